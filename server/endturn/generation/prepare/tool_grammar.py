"""One constraint for a whole reply: a free thought, then the answer or tool calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from endturn.generation.grammar import Constraint, tags
from endturn.generation.grammar.constraint import UnenforceableError
from endturn.generation.grammar.tags import Tag
from endturn.generation.prepare.delegated_grammar import check_markers, delegated_body
from endturn.model.formats import OutputFormat, ReasoningFormat
from endturn.model.formats.arguments import LooseJson, Markup, Schema, alternatives, is_plain_text
from endturn.model.formats.calls import CallGrammar
from endturn.model.formats.delegate import DelegatedTools

_LINE_BREAKS = tags.regex(r"\n{0,2}")
_BARE_KEY = re.compile(r"[\w.-]+")


def reply_constraint(
    format: OutputFormat,
    prompt_tail: str,
    *,
    tools: Sequence[Mapping[str, Any]],
    tool_choice: Literal["auto", "none", "required"],
    parallel: bool,
    answer: Constraint | None,
) -> Constraint | None:
    """Each tool's `parameters` must come from `enforceable`. None if nothing needs enforcing."""
    functions = [tool["function"] for tool in tools if tool_choice != "none"]
    check_markers(format, answer)
    thought = _thought(format, prompt_tail)
    if not functions:
        if answer is None or not (thought or (format.reasoning and format.reasoning.answer_open)):
            return answer
        return _constraint(thought, _framed(tags.of(answer), format.reasoning), answer.param)

    strict = any(function.get("strict") for function in functions)
    if tool_choice == "auto" and parallel and not strict and answer is None:
        return None
    if isinstance(format.tools, DelegatedTools):
        body = delegated_body(format.tools, tools, tool_choice == "required", parallel, answer)
        return _constraint(thought, body, "tools")
    spelling = _spelling(format)
    calls = _calls(spelling, functions, parallel)
    if tool_choice == "required":
        body = tags.sequence(_LINE_BREAKS, calls)
    elif answer:
        framed = _framed(tags.of(answer), format.reasoning)
        body = tags.either(framed, tags.sequence(_LINE_BREAKS, calls))
    else:
        text = _framed(_free_text(spelling), format.reasoning)
        body = tags.sequence(tags.optional(text), tags.optional(calls))
    return _constraint(thought, body, "tools")


def _constraint(thought: Tag | None, body: Tag, param: str) -> Constraint:
    whole = tags.sequence(thought, body) if thought else body
    return Constraint("structural_tag", {"type": "structural_tag", "format": whole}, param)


def _spelling(format: OutputFormat) -> CallGrammar:
    if format.tools and format.tools.spelling:
        return format.tools.spelling
    reason = format.tools_refusal or (
        "this model's tool calls can be read but not enforced. Use tool_choice 'auto' without "
        "strict, parallel_tool_calls or response_format, or start the server with "
        "--tool-call-parser."
    )
    raise UnenforceableError("tools", reason)


def _thought(format: OutputFormat, prompt_tail: str) -> Tag | None:
    state, reasoning = format.thought_after(prompt_tail), format.reasoning
    if reasoning is None or state == "over":
        return None
    rest = tags.sequence(tags.text_until(reasoning.close), reasoning.reopen or _LINE_BREAKS)
    if state == "open":
        return rest
    return tags.optional("" if reasoning.reopen else _LINE_BREAKS, reasoning.open, rest)


def _framed(content: Tag, reasoning: ReasoningFormat | None) -> Tag:
    if reasoning is None:
        return content
    return tags.sequence(reasoning.answer_open, content, _ending([reasoning.answer_close]))


def _free_text(spelling: CallGrammar) -> Tag:
    text = tags.text_without(spelling.triggers)
    if any(marker in spelling.openers[0] + spelling.head for marker in spelling.triggers):
        return text
    # Where a call needs no marker, its first character is all that tells it from an answer.
    return tags.sequence(tags.regex(r"[^\s{<]"), text)


def _calls(spelling: CallGrammar, functions: list[Mapping[str, Any]], parallel: bool) -> Tag:
    calls = [_call(spelling, function) for function in functions]
    if parallel and spelling.separator is not None:
        body = tags.several(calls, spelling.separator)
    else:
        body = tags.either(*calls)
    return tags.sequence(tags.either(*spelling.openers), body, _ending(spelling.closers))


def _ending(closers: Sequence[str]) -> Tag | str:
    """A grammar takes an end token only where it is complete, so it is complete before each."""
    return tags.optional(closers[0], _ending(closers[1:])) if any(closers) else ""


def _call(spelling: CallGrammar, function: Mapping[str, Any]) -> Tag:
    before, index, after = (
        part.replace("NAME", function["name"]) for part in spelling.head.partition("INDEX")
    )
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    arguments = _arguments(spelling.arguments, schema)
    content = tags.sequence(index and tags.regex(r"[0-9]{1,4}"), after, arguments)
    return tags.tag(before, content, spelling.tail)


def _arguments(style: Markup | LooseJson | None, schema: Schema) -> Tag:
    """xgrammar's own markup styles let a bounded string run past its closing tag.

    So the arguments are laid out here. An object that is more than a list of named properties is
    written as JSON, which every reader takes too.
    """
    names = list(schema.get("properties", ()))
    is_list = bool(names) or ("properties" in schema) or schema.get("additionalProperties") is False
    is_counted = "minProperties" in schema or "maxProperties" in schema
    if style is None or not is_list or is_counted or not all(map(_BARE_KEY.fullmatch, names)):
        return tags.json(schema)
    required = set(schema.get("required", ()))
    if isinstance(style, Markup):
        members = {name: _marked_up(style, name, schema) for name in names}
        return tags.sequence(
            *(m if n in required else tags.optional(m) for n, m in members.items())
        )

    names.sort(key=str.lower)  # The order that templates show them in.
    # Commas point towards one member: a required one, or else the last.
    pivot = next((i for i, name in enumerate(names) if name in required), len(names) - 1)
    pieces = []
    for i, name in enumerate(names):
        value = _loose_value(style, name, schema)
        member = tags.sequence("," * (i > pivot), f"{name}:", value, "," * (i < pivot))
        pieces.append(member if name in required else tags.optional(member))
    return tags.sequence("{", *pieces, "}")


def _marked_up(style: Markup, name: str, root: Schema) -> Tag:
    options = alternatives(root["properties"][name], root)
    if is_plain_text(options):
        texts = [_plain_text(option, style.after_value.strip()) for option in options]
        value = tags.either(*texts, *["null"] * _allows_null(options))
    else:
        value = _json_value(name, root)
    return tags.sequence(style.before_key + name + style.before_value, value, style.after_value)


def _loose_value(style: LooseJson, name: str, root: Schema) -> Tag:
    options = alternatives(root["properties"][name], root)
    if not is_plain_text(options):
        return _json_value(name, root)
    texts = [text for option in options if (text := _plain_text(option, style.quote))]
    quoted = [tags.sequence(style.quote, text, style.quote) for text in texts]
    return tags.either(*quoted, *["null"] * _allows_null(options))


def _plain_text(option: Schema, close: str) -> Tag | None:
    if "enum" in option:
        words = [word for word in option["enum"] if word is not None and close not in word]
        return tags.either(*words) if words else None
    if option["type"] == "null":
        return None
    if "minLength" in option or "maxLength" in option:
        count = f"{option.get('minLength', 0)},{option.get('maxLength', '')}"
        return tags.regex(f"[^{re.escape(close[0])}]{{{count}}}")
    return tags.argument_until(close)


def _allows_null(options: list[Schema]) -> bool:
    return any(o.get("type") == "null" or None in o.get("enum", ()) for o in options)


def _json_value(name: str, root: Schema) -> Tag:
    return tags.json({**root["properties"][name], "$defs": root.get("$defs", {})})
