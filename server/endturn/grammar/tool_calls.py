"""Build one constraint for a whole reply: free reasoning, then the answer or tool calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from endturn.core.conversation import Tool
from endturn.grammar import call_tags, tags
from endturn.grammar.call_tags import BEFORE_CALLS
from endturn.grammar.constraint import Constraint, UnenforceableError
from endturn.grammar.tags import Tag
from endturn.model.formats.delegate import DelegatedTools
from endturn.model.formats.markers import MARKER, SLOT, pieces, words
from endturn.model.formats.output import Framing, OutputFormat
from endturn.model.formats.tool_format import CallSyntax, ToolFormat

_LINE_BREAKS = tags.regex(r"\n{0,2}")
_ADVICE = "Use tool_choice 'auto' without strict, parallel_tool_calls or response_format."


def reply_constraint(
    format: OutputFormat,
    prompt_tail: str,
    *,
    tools: Sequence[Tool],
    tool_choice: Literal["auto", "none", "required"],
    parallel: bool,
    answer: Constraint | None,
    strict: bool = False,
) -> Constraint | None:
    """Return the constraint on the reply, or None if nothing needs enforcing.

    `answer` constrains the answer alone. Each tool's `parameters` must come from `enforceable`.
    With `strict`, calls are constrained even if no tool asks for it.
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
        return _constraint(reasoning, framed(tags.of(answer), framing), answer.param)

    strict = strict or any(tool.strict for tool in tools)
    if tool_choice == "auto" and parallel and not strict and answer is None:
        return None
    if isinstance(format.tools, DelegatedTools):
        body = _delegated_body(format.tools, tools, tool_choice == "required", parallel, answer)
        return _constraint(reasoning, body, "tools")
    if format.tools is None:
        raise UnenforceableError("tools", format.tools_refusal)
    calls = _calls(format.tools.syntax, tools, parallel, framing)
    if tool_choice == "required":
        body = tags.sequence(BEFORE_CALLS, calls)
    elif answer:
        body = tags.either(framed(tags.of(answer), framing), tags.sequence(BEFORE_CALLS, calls))
    else:
        text = framed(_free_text(format.tools), framing)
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


def framed(content: Tag, framing: Framing) -> Tag:
    """Match an answer with the markers around it."""
    closers = pieces(framing.answer_close + framing.turn_close)
    return tags.sequence(_spaced(framing.answer_open), content, _optional_closers(closers))


def _spaced(marker: str) -> Tag | str:
    """Allow a space between the turn's header and a marker that begins with a word."""
    return tags.sequence(tags.optional(" "), marker) if marker[:1].isalpha() else marker


def call_starts(format: ToolFormat) -> list[str]:
    """Return the texts that free text must not hold, because they would start a call."""
    triggers = dict.fromkeys(words(trigger)[0] for trigger in format.triggers)
    # An answer may contain a plain word, so only the whole marker that it starts is excluded.
    excluded = [t for t in format.triggers if words(t)[0].isidentifier() or len(words(t)[0]) < 3]
    return [t for t in triggers if not t.isidentifier() and len(t) > 2] + excluded


def _free_text(format: ToolFormat) -> Tag:
    """Match any text that does not start a tool call."""
    text = tags.text_without(call_starts(format))
    if all(syntax.is_marked for syntax in format.syntaxes):
        return text
    # Where a call needs no marker, its first character is all that tells it from an answer.
    fence = "`" * any(syntax.is_fenced for syntax in format.syntaxes)
    return tags.sequence(tags.regex(rf"[^\s{{<\[{fence}]"), text)


def _calls(syntax: CallSyntax, tools: Sequence[Tool], parallel: bool, framing: Framing) -> Tag:
    # The last marker of a call may be an end token, so it counts among the closers.
    *inner, last = pieces(syntax.tail) or [""]
    if not MARKER.match(last) or SLOT.search(last):
        inner, last = [*inner, last], ""
    calls = [call_tags.call(syntax, tool, "".join(inner)) for tool in tools]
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
