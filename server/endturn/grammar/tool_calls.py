"""Build one constraint for a whole reply: free reasoning, then the answer or tool calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from endturn.core.conversation import Tool
from endturn.grammar import tags
from endturn.grammar.constraint import Constraint, UnenforceableError
from endturn.grammar.tags import Tag
from endturn.model.formats.delegate import DelegatedTools
from endturn.model.formats.markers import ID, INDEX, KEY, MARKER, NAME, SLOT, TYPE, pieces, words
from endturn.model.formats.output import Framing, OutputFormat
from endturn.model.formats.schemas import Schema, alternatives, is_plain_text, types_of
from endturn.model.formats.tool_format import (
    Arguments,
    CallSyntax,
    Json,
    Markup,
    Python,
    ToolFormat,
)

_LINE_BREAKS = tags.regex(r"\n{0,2}")
_BEFORE_CALLS = tags.regex(r" ?\n{0,2}")
_SLOTS = {INDEX: tags.regex("[0-9]{1,4}"), ID: tags.regex("[A-Za-z0-9_-]{1,40}")}
_BARE_KEY = re.compile(r"[\w.-]+")
_ADVICE = "Use tool_choice 'auto' without strict, parallel_tool_calls or response_format."


def reply_constraint(
    format: OutputFormat,
    prompt_tail: str,
    *,
    tools: Sequence[Tool],
    tool_choice: Literal["auto", "none", "required"],
    parallel: bool,
    answer: Constraint | None,
) -> Constraint | None:
    """Return the constraint on the reply, or None if nothing needs enforcing.

    `answer` constrains the answer alone. Each tool's `parameters` must come from `enforceable`.
    """
    if format.reasoning and format.delegates_reasoning:
        reason = (
            f"it cannot be enforced, since the reasoning parser {format.reasoning.name} does not "
            f"say where an answer begins. {'Remove it.' if answer else _ADVICE}"
        )
        raise UnenforceableError(answer.param if answer else "tools", reason)
    reasoning = _reasoning(format, prompt_tail)
    framing = format.framing
    if not reasoning and prompt_tail.rstrip().endswith(framing.answer_open.strip()):
        framing = replace(framing, answer_open="")
    if not tools or tool_choice == "none":
        if answer is None or not (reasoning or framing.answer_open):
            return answer
        return _constraint(reasoning, _framed(tags.of(answer), framing), answer.param)

    strict = any(tool.strict for tool in tools)
    if tool_choice == "auto" and parallel and not strict and answer is None:
        return None
    if isinstance(format.tools, DelegatedTools):
        body = _delegated_body(format.tools, tools, tool_choice == "required", parallel, answer)
        return _constraint(reasoning, body, "tools")
    if format.tools is None:
        raise UnenforceableError("tools", format.tools_refusal)
    calls = _calls(format.tools.syntax, tools, parallel, framing)
    if tool_choice == "required":
        body = tags.sequence(_BEFORE_CALLS, calls)
    elif answer:
        framed = _framed(tags.of(answer), framing)
        body = tags.either(framed, tags.sequence(_BEFORE_CALLS, calls))
    else:
        text = _framed(_free_text(format.tools), framing)
        body = tags.sequence(tags.optional(text), tags.optional(calls))
    return _constraint(reasoning, body, "tools")


def _constraint(reasoning: Tag | None, body: Tag, param: str) -> Constraint:
    whole = tags.sequence(reasoning, body) if reasoning else body
    return Constraint("structural_tag", {"type": "structural_tag", "format": whole}, param)


def _delegated_body(
    format: DelegatedTools,
    tools: Sequence[Tool],
    required: bool,
    parallel: bool,
    answer: Constraint | None,
) -> Tag:
    """Match what follows the reasoning, when another library's parser reads the calls."""
    only_calls = required or answer is not None
    offered = [tool.as_dict() for tool in tools]
    calls = format.parser.calls_tag(offered, required=only_calls, parallel=parallel)
    if calls is None:
        reason = f"the parser {format.name} reads calls but has no grammar for them. {_ADVICE}"
        raise UnenforceableError("tools", reason)
    return tags.either(tags.of(answer), calls) if answer and not required else calls


def _reasoning(format: OutputFormat, prompt_tail: str) -> Tag | None:
    """Match the reasoning that may still follow the prompt, if any."""
    state, reasoning = format.reasoning_after(prompt_tail), format.reasoning
    if reasoning is None or state == "over":
        return None
    after = reasoning.reopen.rstrip(" ") or _LINE_BREAKS
    rest = tags.sequence(tags.text_until(reasoning.close), after)
    if state == "open":
        return rest
    return tags.optional("" if reasoning.reopen else _LINE_BREAKS, _spaced(reasoning.open), rest)


def _framed(content: Tag, framing: Framing) -> Tag:
    closers = pieces(framing.answer_close + framing.turn_close)
    return tags.sequence(_spaced(framing.answer_open), content, _optional_closers(closers))


def _spaced(marker: str) -> Tag | str:
    """Allow a space between the turn's header and a marker that begins with a word."""
    return tags.sequence(tags.optional(" "), marker) if marker[:1].isalpha() else marker


def _free_text(format: ToolFormat) -> Tag:
    """Match any text that does not start a tool call."""
    triggers = dict.fromkeys(words(trigger)[0] for trigger in format.triggers)
    # An answer may contain a plain word, so only the whole marker that it starts is excluded.
    excluded = [t for t in format.triggers if words(t)[0].isidentifier() or len(words(t)[0]) < 3]
    text = tags.text_without(
        [t for t in triggers if not t.isidentifier() and len(t) > 2] + excluded
    )
    if all(syntax.is_marked for syntax in format.syntaxes):
        return text
    # Where a call needs no marker, its first character is all that tells it from an answer.
    return tags.sequence(tags.regex(r"[^\s{<\[]"), text)


def _calls(syntax: CallSyntax, tools: Sequence[Tool], parallel: bool, framing: Framing) -> Tag:
    # The last marker of a call may be an end token, so it counts among the closers.
    *inner, last = pieces(syntax.tail) or [""]
    if not MARKER.match(last) or SLOT.search(last):
        inner, last = [*inner, last], ""
    calls = [_call(syntax, tool, "".join(inner)) for tool in tools]
    if parallel and syntax.separator is not None:
        body = tags.one_or_more(calls, last + syntax.separator)
    else:
        body = tags.either(*calls)
    # A model may end its turn with a line break, which must not commit it to another call.
    closers = [*pieces(last + syntax.close + framing.turn_close), "\n"]
    lead = map(tags.optional, syntax.lead)
    return tags.sequence(*lead, syntax.open, body, _optional_closers(closers))


def _optional_closers(closers: Sequence[str]) -> Tag | str:
    """Match any prefix of the closers, since an end token is allowed only where a grammar ends."""
    return tags.optional(closers[0], _optional_closers(closers[1:])) if any(closers) else ""


def _call(syntax: CallSyntax, tool: Tool, tail: str) -> Tag:
    def filled(marker: str) -> list[Any]:
        """Fill a marker's slots. Strings alternate with tags, and come first and last."""
        parts = re.split(f"({SLOT.pattern})", marker)
        parts = [tool.name if part == NAME else _SLOTS.get(part, part) for part in parts]
        joined: list[Any] = [""]
        for part in parts:
            joined += [part, ""] if isinstance(part, dict) else [joined.pop() + part]
        return joined

    begin, *head = filled(syntax.head)
    *rest, end = filled(tail)
    schema = {**tool.schema, "type": "object"}
    return tags.tag(begin, tags.sequence(*head, _arguments(syntax.arguments, schema), *rest), end)


def _arguments(style: Arguments, schema: Schema) -> Tag:
    """Return the tag for arguments that fit the schema.

    xgrammar's own markup styles are not used, since they let a bounded string run past its closing
    tag. An object that is more than named properties is written as JSON, which every parser reads.
    """
    names = list(schema.get("properties", ()))
    is_list = bool(names) or ("properties" in schema) or schema.get("additionalProperties") is False
    is_counted = "minProperties" in schema or "maxProperties" in schema
    if style == Json() or not is_list or is_counted or not all(map(_BARE_KEY.fullmatch, names)):
        return tags.json(schema)
    required = set(schema.get("required", ()))
    if isinstance(style, Markup):
        members = {name: _marked_up(style, name, schema) for name in names}
        return _joined(members, required, style.separator)
    if isinstance(style, Python):
        members = {name: tags.sequence(f"{name}=", _python_value(name, schema)) for name in names}
        return _joined(members, required, ", ")
    names.sort(key=str.lower)  # Templates show the arguments in this order.
    members = {
        name: tags.sequence(f"{name}:", _custom_quoted_value(style, name, schema)) for name in names
    }
    return tags.sequence("{", _joined(members, required, ","), "}")


def _joined(members: Mapping[str, Tag], required: set[str], separator: str) -> Tag:
    # The pivot is a required member, or else the last. A member before it carries the separator
    # that follows, and a member after it the one that precedes, so any optional one can be omitted.
    pivot = next((i for i, name in enumerate(members) if name in required), len(members) - 1)
    parts = []
    for i, (name, member) in enumerate(members.items()):
        part = tags.sequence(separator * (i > pivot), member, separator * (i < pivot))
        parts.append(part if name in required else tags.optional(part))
    return tags.sequence(*parts)


def _marked_up(style: Markup, name: str, root: Schema) -> Tag:
    options = alternatives(root["properties"][name], root)
    close = style.after_value.replace(KEY, name)
    if is_plain_text(options) and not style.quotes_strings:
        texts = [_plain_text(option, pieces(close.strip())[0]) for option in options]
        value = tags.either(*texts, *["null"] * _allows_null(options))
    else:
        value = _python_value(name, root)  # Many templates print a boolean as Python does.
    opening, labels = style.before_key + name + style.before_value, dict(style.types)
    kinds = [kind for kind in labels if kind in types_of(options)] or labels
    openings = dict.fromkeys(opening.replace(TYPE, labels[kind]) for kind in kinds)
    return tags.sequence(tags.either(*openings) if openings else opening, value, close)


def _python_value(name: str, root: Schema) -> Tag:
    """Match a JSON value, or `True`, `False` and `None` where the schema allows them."""
    options = alternatives(root["properties"][name], root)
    is_boolean = any(o.get("type") == "boolean" and "enum" not in o for o in options)
    constants = ["True", "False"] * is_boolean + ["None"] * _allows_null(options)
    return tags.either(_json_value(name, root), *constants)


def _custom_quoted_value(style: Json, name: str, root: Schema) -> Tag:
    options = alternatives(root["properties"][name], root)
    if not is_plain_text(options):
        return _json_value(name, root)
    texts = [text for option in options if (text := _plain_text(option, style.quote))]
    quoted = [tags.sequence(style.quote, text, style.quote) for text in texts]
    return tags.either(*quoted, *["null"] * _allows_null(options))


def _plain_text(option: Schema, close: str) -> Tag | None:
    if "enum" in option:
        texts = [text for text in option["enum"] if text is not None and close not in text]
        return tags.either(*texts) if texts else None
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
