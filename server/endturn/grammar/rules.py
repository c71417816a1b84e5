"""Rules that xgrammar takes, and then does badly with."""

import os
import re
from collections import defaultdict

from endturn.grammar import ebnf
from endturn.grammar.ebnf import Choices, Rule

_MOST_OPTIONS = 256
_RULE = re.compile(r"^([\w.-]+)(?:\[[^\n]*?\])? ::= (.*)$", re.MULTILINE)
_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')
_NEEDED = re.compile(r"(?<![\w.-])([A-Za-z_][\w.-]*+)(?!\{0,)")


def endless_rule(grammar: str) -> str | None:
    """One that no text can satisfy, and that would strand the sampler. Takes xgrammar's print."""
    rules = dict(_RULE.findall(grammar))
    ready: list[str] = []
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    for name, body in rules.items():
        # A macro such as a tag dispatch can end without entering the rules that it names.
        choices = _TERMINAL.sub("", body).partition("(=")[0] if body.startswith("(") else ""
        for sequence in choices.split("|"):
            needs = {rule for rule in _NEEDED.findall(sequence) if rule in rules}
            for rule in needs:
                waiting[rule].append((name, needs))
            if not needs:
                ready.append(name)
    for finished in ready:  # The list grows as rules are freed.
        rules.pop(finished, None)
        for name, needs in waiting.pop(finished, ()):
            needs.remove(finished)
            if not needs:
                ready.append(name)
    return next(iter(rules), None)


def split_long_choices(grammar: str) -> str:
    """Make a tree of each long list of texts, which xgrammar would compile in quadratic time."""
    rules = ebnf.parse(grammar)
    long = [name for name, rule in rules.items() if _is_long(rule)]
    for name in long:  # The list grows.
        options = rules[name].body
        assert not isinstance(options, str)
        kept: Choices = []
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
            rules[branch] = Rule(tails)
            long += [branch] * _is_long(rules[branch])
            kept.append([ebnf.literal(shared), branch])
        rules[name].body = kept
    return ebnf.unparse(rules) if long else grammar


def _is_long(rule: Rule) -> bool:
    is_plain = not (isinstance(rule.body, str) or rule.attributes)
    return is_plain and len(rule.body) > _MOST_OPTIONS
