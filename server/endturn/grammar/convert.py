"""Convert constraints to EBNF. A caller's input can hang or crash this, so the worker runs it."""

import json
import os
import re
from collections import defaultdict
from typing import Any

import xgrammar

from endturn.core.errors import RequestError, shorten
from endturn.grammar import ebnf, tags
from endturn.grammar.patterns import unsupported_feature
from endturn.grammar.schema.narrowing import enforceable
from endturn.grammar.strings import fill_placeholders, keep_other_keys_apart, with_placeholders

# This allows a line break and five levels of four-space indentation.
_MAX_WHITESPACE = 21
_WHITESPACE = r"[ \n\r\t]"
_MAX_OPTIONS = 256


def to_ebnf(kind: str, value: Any, vocabulary: xgrammar.TokenizerInfo) -> str:
    """Return the grammar for a `Constraint`'s kind and value, as xgrammar prints it."""
    match kind:
        case "json":
            grammar = _rewritten(_from_schema(value))
        case "regex":
            grammar = xgrammar.Grammar.from_regex(_checked_regex(value))
        case "choice":
            grammar = _from_choices(value)
        case "grammar":
            grammar = _from_text(value, vocabulary)
        case _:
            grammar = _rewritten(_from_tag(value, vocabulary))
    text = str(grammar)
    if rule := _endless_rule(text):
        raise ValueError(f"no text can satisfy it, as its rule '{shorten(rule)}' never ends")
    return text


def split_long_choices(grammar: str) -> str:
    """Turn each long choice of literals into a trie, since xgrammar takes quadratic time on it."""
    rules = ebnf.parse(grammar)
    long = [name for name, rule in rules.items() if _is_long(rule)]
    for name in long:  # The loop appends to this list.
        options = rules[name].body
        assert not isinstance(options, str)
        kept: ebnf.Choices = []
        groups = defaultdict(list)
        for first, *rest in options:
            if first[0] == '"' and (text := ebnf.text_of(first)):
                groups[text[0]].append((text, rest))
            else:
                kept.append([first, *rest])
        for group in groups.values():
            shared = os.path.commonprefix([text for text, _ in group])  # noqa: RUF071
            tails = [[ebnf.literal(text.removeprefix(shared)), *rest] for text, rest in group]
            branch = f"endturn.branch_{len(rules)}"
            rules[branch] = ebnf.Rule(tails)
            long += [branch] * _is_long(rules[branch])
            kept.append([ebnf.literal(shared), branch])
        rules[name].body = kept
    return ebnf.unparse(rules) if long else grammar


def _is_long(rule: ebnf.Rule) -> bool:
    is_plain = not (isinstance(rule.body, str) or rule.attributes)
    return is_plain and len(rule.body) > _MAX_OPTIONS


def _endless_rule(grammar: str) -> str | None:
    """Name a rule that no text can satisfy, since the sampler could never leave it."""
    rules = ebnf.parse(grammar)
    ready: list[str] = []
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    for name, rule in rules.items():
        # A macro such as a tag dispatch can end without entering the rules that it names.
        for sequence in [[]] if isinstance(rule.body, str) else rule.body:
            needs = {e.partition("{")[0] for e in sequence if "{0," not in e} & rules.keys()
            for needed in needs:
                waiting[needed].append((name, needs))
            if not needs:
                ready.append(name)
    for finished in ready:  # The loop appends each rule that it finds can end.
        rules.pop(finished, None)
        for name, needs in waiting.pop(finished, ()):
            needs.remove(finished)
            if not needs:
                ready.append(name)
    return next(iter(rules), None)


def _from_schema(schema: dict[str, Any]) -> xgrammar.Grammar:
    text = json.dumps(with_placeholders(schema))
    return xgrammar.Grammar.from_json_schema(text, max_whitespace_cnt=_MAX_WHITESPACE)


def _rewritten(grammar: xgrammar.Grammar) -> xgrammar.Grammar:
    """Replace xgrammar's rules for JSON strings, keys and whitespace with ours."""
    rules = ebnf.parse(str(grammar))
    fill_placeholders(rules)
    keep_other_keys_apart(rules)
    _budget_whitespace(rules)
    return xgrammar.Grammar.from_ebnf(ebnf.unparse(rules))


def _budget_whitespace(rules: dict[str, ebnf.Rule]) -> None:
    """Bound whitespace by `max_chars`, since a counted repeat compiles 15 times larger.

    Each place gets its own rule, since masks are slow in a rule that many places share.
    """
    spaces = [name for name, rule in rules.items() if rule.body == [[_WHITESPACE]]]
    counted = {f"{name}{{0, {_MAX_WHITESPACE}}}" for name in spaces}
    budget = ebnf.Rule([[f"{_WHITESPACE}*"]], f"[max_chars={_MAX_WHITESPACE}]")
    for rule in list(rules.values()):
        for option in [] if isinstance(rule.body, str) else rule.body:
            for at in (at for at, element in enumerate(option[:-1]) if element in counted):
                option[at] = f"endturn.whitespace_{len(rules)}"
                rules[option[at]] = budget


def _checked_regex(pattern: str) -> str:
    if feature := unsupported_feature(pattern):
        raise ValueError(f"a regex with {feature} is not supported")
    return pattern


def _from_choices(choices: list[str]) -> xgrammar.Grammar:
    if not choices or any("\0" in choice for choice in choices):
        raise ValueError("it needs at least one choice, and none with a NUL character")
    literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    return xgrammar.Grammar.from_ebnf("root ::= " + " | ".join(literals))


def _from_text(text: str, vocabulary: xgrammar.TokenizerInfo) -> xgrammar.Grammar:
    if "\0" in text:
        raise ValueError("a grammar with a NUL character is not supported")
    if re.search(r"^\s*[\w.-]+\s*(\[[^\]\n]*\]\s*)?::=", text, re.MULTILINE):
        return xgrammar.Grammar.from_ebnf(text)
    return xgrammar.Grammar.from_lark(text, tokenizer_info=vocabulary)


def _from_tag(tag: dict[str, Any], vocabulary: xgrammar.TokenizerInfo) -> xgrammar.Grammar:
    if "structures" in tag:  # This is the legacy form of a structural tag.
        each = [tags.tag(s["begin"], tags.json(s["schema"]), s["end"]) for s in tag["structures"]]
        tag = {"format": {"type": "triggered_tags", "triggers": tag["triggers"], "tags": each}}
    checked = {"type": "structural_tag", "format": _checked_format(tag["format"], vocabulary)}
    return xgrammar.Grammar.from_structural_tag(json.dumps(checked))


def _checked_format(node: Any, vocabulary: xgrammar.TokenizerInfo) -> Any:
    """Check and convert a tag's nested schemas, patterns and grammars like top-level ones."""
    match node:
        case {"type": "json_schema", "json_schema": dict(schema), **options} if not options:
            return _embedded(_from_schema(_checked_schema(schema)))
        case {"type": "json_schema" | "qwen_xml_parameter", "json_schema": dict(schema)}:
            bound = node.get("max_whitespace_cnt") or _MAX_WHITESPACE
            schema = _checked_schema(schema)
            if node["type"] == "json_schema" and node.get("style", "json") == "json":
                schema = with_placeholders(schema)
            return {**node, "json_schema": schema, "max_whitespace_cnt": bound}
        case {"type": "regex", "pattern": str(pattern)}:
            return _embedded(xgrammar.Grammar.from_regex(_checked_regex(pattern)))
        case {"type": "grammar", "grammar": str(text)}:
            return _embedded(_from_text(text, vocabulary))
        case {"type": "structural_tag"} | {"structures": _}:
            return _embedded(_from_tag(node, vocabulary))
        case str() if "\0" in node:
            raise ValueError("a NUL character is not supported")
        case dict():
            return {key: _checked_format(child, vocabulary) for key, child in node.items()}
        case list():
            return [_checked_format(child, vocabulary) for child in node]
    return node


def _embedded(grammar: xgrammar.Grammar) -> tags.Tag:
    return tags.grammar(str(grammar))


def _checked_schema(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        narrowed, left_out = enforceable(schema, "")
    except RequestError as error:
        raise ValueError(error.reason) from None
    if left_out:
        raise ValueError(f"a schema in it has {shorten(left_out[0], 200)}, which is not supported")
    return narrowed
