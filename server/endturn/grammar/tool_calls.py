"""One constraint for a whole reply: a free thought, then the answer or tool calls."""
# MERGED: What can be enforced of a reply that a delegate reads.

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from endturn.core.conversation import Tool
from endturn.grammar import tags
from endturn.grammar.constraint import Constraint, UnenforceableError
from endturn.grammar.tags import Tag
from endturn.grammar.tool_arguments import arguments
from endturn.model.formats import OutputFormat, ToolFormat
from endturn.model.formats.delegate import DelegatedTools
from endturn.model.formats.markers import ID, INDEX, MARKER, NAME, SLOT, pieces, words
from endturn.model.formats.reasoning import Framing
from endturn.model.formats.tool_format import CallSyntax

_LINE_BREAKS = tags.regex(r"\n{0,2}")
_LAYOUT = tags.regex(r" ?\n{0,2}")
_SLOTS = {INDEX: tags.regex("[0-9]{1,4}"), ID: tags.regex("[A-Za-z0-9_-]{1,40}")}


def reply_constraint(
    format: OutputFormat,
    prompt_tail: str,
    *,
    tools: Sequence[Tool],
    tool_choice: Literal["auto", "none", "required"],
    parallel: bool,
    answer: Constraint | None,
) -> Constraint | None:
    """Each tool's `parameters` must come from `enforceable`. None if nothing needs enforcing."""
    check_markers(format, answer)
    thought = _thought(format, prompt_tail)
    framing = format.framing
    if not thought and prompt_tail.rstrip().endswith(framing.answer_open.strip()):
        framing = replace(framing, answer_open="")
    if not tools or tool_choice == "none":
        if answer is None or not (thought or framing.answer_open):
            return answer
        return _constraint(thought, _framed(tags.of(answer), framing), answer.param)

    strict = any(tool.strict for tool in tools)
    if tool_choice == "auto" and parallel and not strict and answer is None:
        return None
    if isinstance(format.tools, DelegatedTools):
        body = delegated_body(format.tools, tools, tool_choice == "required", parallel, answer)
        return _constraint(thought, body, "tools")
    if format.tools is None:
        raise UnenforceableError("tools", format.tools_refusal)
    calls = _calls(format.tools.syntax, tools, parallel, framing)
    if tool_choice == "required":
        body = tags.sequence(_LAYOUT, calls)
    elif answer:
        framed = _framed(tags.of(answer), framing)
        body = tags.either(framed, tags.sequence(_LAYOUT, calls))
    else:
        text = _framed(_free_text(format.tools), framing)
        body = tags.sequence(tags.optional(text), tags.optional(calls))
    return _constraint(thought, body, "tools")


def _constraint(thought: Tag | None, body: Tag, param: str) -> Constraint:
    whole = tags.sequence(thought, body) if thought else body
    return Constraint("structural_tag", {"type": "structural_tag", "format": whole}, param)


def _thought(format: OutputFormat, prompt_tail: str) -> Tag | None:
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
    return tags.sequence(_spaced(framing.answer_open), content, _ending(closers))


def _spaced(marker: str) -> Tag | str:
    """A marker that begins with a word may be set off from the header by a space."""
    return tags.sequence(tags.optional(" "), marker) if marker[:1].isalpha() else marker


def _free_text(format: ToolFormat) -> Tag:
    triggers = dict.fromkeys(words(trigger)[0] for trigger in format.triggers)
    # A plain word may stand in an answer, so it is barred only with the rest of its marker.
    barred = [t for t in format.triggers if words(t)[0].isidentifier() or len(words(t)[0]) < 3]
    text = tags.text_without([t for t in triggers if not t.isidentifier() and len(t) > 2] + barred)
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
        body = tags.several(calls, last + syntax.separator)
    else:
        body = tags.either(*calls)
    # A model that ends its turn with a line break must not be held to another call by it.
    closers = [*pieces(last + syntax.close + framing.turn_close), "\n"]
    lead = map(tags.optional, syntax.lead)
    return tags.sequence(*lead, syntax.open, body, _ending(closers))


def _ending(closers: Sequence[str]) -> Tag | str:
    """A grammar takes an end token only where it is complete, so it is complete before each."""
    return tags.optional(closers[0], _ending(closers[1:])) if any(closers) else ""


def _call(syntax: CallSyntax, tool: Tool, tail: str) -> Tag:
    def filled(marker: str) -> list[Any]:
        parts = re.split(f"({SLOT.pattern})", marker)
        parts = [tool.name if part == NAME else _SLOTS.get(part, part) for part in parts]
        joined: list[Any] = [""]
        for part in parts:
            joined += [part, ""] if isinstance(part, dict) else [joined.pop() + part]
        return joined

    begin, *head = filled(syntax.head)
    *rest, end = filled(tail)
    schema = {**tool.schema, "type": "object"}
    return tags.tag(begin, tags.sequence(*head, arguments(syntax.arguments, schema), *rest), end)


_FREE_CALLS = "Use tool_choice 'auto' without strict, parallel_tool_calls or response_format."


def check_markers(format: OutputFormat, answer: Constraint | None) -> None:
    if format.reasoning and format.delegates_reasoning:
        reason = (
            f"it cannot be enforced, since the reasoning parser {format.reasoning.name} does not "
            f"say where an answer begins. {'Remove it.' if answer else _FREE_CALLS}"
        )
        raise UnenforceableError(answer.param if answer else "tools", reason)


def delegated_body(
    format: DelegatedTools,
    tools: Sequence[Tool],
    required: bool,
    parallel: bool,
    answer: Constraint | None,
) -> tags.Tag:
    """All that may follow the thought."""
    only_calls = required or answer is not None
    offered = [tool.as_dict() for tool in tools]
    calls = format.parser.calls_tag(offered, required=only_calls, parallel=parallel)
    if calls is None:
        reason = f"the parser {format.name} reads calls but has no grammar for them. {_FREE_CALLS}"
        raise UnenforceableError("tools", reason)
    return tags.either(tags.of(answer), calls) if answer and not required else calls
