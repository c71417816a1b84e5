"""Split a reply, as it arrives, into its reasoning, its answer and its tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from endturn.core.conversation import Tool
from endturn.generation.decode.delegation import DelegatedReply
from endturn.model.formats.delegate import DelegatedTools, Step
from endturn.model.formats.markers import MarkerTokens
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.reading.reply import ReplyReader
from endturn.model.formats.tool_format import CallEvent, ToolFormat


class Parsed(NamedTuple):
    content: str = ""
    reasoning: str = ""
    events: Sequence[CallEvent] = ()


def needs_parser(
    format: OutputFormat, prompt_tail: str, tools: Sequence[Tool], *, constrained: bool = False
) -> bool:
    """Whether the reply to this prompt can contain anything other than a plain answer."""
    if tools or format.framing or format.delegates_reasoning:
        return True
    # Models write reasoning markers even after a prompt that closed the reasoning.
    is_ruled_out = constrained and format.reasoning_after(prompt_tail) == "over"
    return format.reasoning is not None and not is_ruled_out


class ReplyParser:
    """Parses one reply with a `ReplyReader`, and trims the whitespace around its parts.

    With an external parser there are three stages: one reader takes out the reasoning, the external
    parser reads the rest, and a second reader looks for calls in what that returns.
    """

    def __init__(
        self,
        format: OutputFormat,
        prompt_tail: str,
        tools: Sequence[Tool],
        variables: Mapping[str, Any] | None = None,
        tokens: MarkerTokens | None = None,
        *,
        shows_broken_calls: bool = True,
    ) -> None:
        """With `tokens`, each piece must be one token's text."""
        state = format.reasoning_after(prompt_tail)
        reasoning = None if format.delegates_reasoning else format.reasoning
        self.in_reasoning = state == "open"
        self._delegates_reasoning = format.delegates_reasoning
        self._delegated: tuple[ReplyReader, DelegatedReply] | None = None
        self._hidden = None
        theirs = tools if isinstance(format.tools, DelegatedTools) else ()
        if format.delegate and (theirs or format.delegates_reasoning):
            splitter = ReplyReader(
                reasoning=reasoning,
                tokens=tokens and tokens._replace(hidden=None),
                in_reasoning=self.in_reasoning,
                has_reasoned=state == "over",
            )
            delegated = DelegatedReply(format.delegate, prompt_tail, theirs, variables or {})
            self._delegated = splitter, delegated
            # The external parser needs the special tokens, and what it returns is only text.
            reasoning, tokens, self._hidden = None, None, tokens and tokens.hidden
        self._reader = ReplyReader(
            tools=format.tools if tools and isinstance(format.tools, ToolFormat) else None,
            schemas={tool.name: tool.schema for tool in tools},
            reasoning=reasoning,
            framing=format.framing,
            turn_header=format.after_question,
            tokens=tokens,
            in_reasoning=self.in_reasoning,
            has_reasoned=state == "over",
            shows_broken_calls=shows_broken_calls,
        )
        self._output = self._reader.output
        self._reasoning = _Trimmer()
        self._content = _Trimmer()
        self._trims = bool(tools or format.framing or self._delegated)
        # Line breaks after reasoning belong to the format, even if the prompt closed it.
        self._skips_breaks = format.reasoning is not None
        self._has_calls = False

    @property
    def undecided_from(self) -> int | None:
        """The offset from which the text may belong to a call that has not ended yet."""
        return self._reader.undecided_from

    def constrain(self, offset: int = 0) -> None:
        """Say that a grammar guides the reply from an offset on, so that a spelt marker counts."""
        self._reader.constrain(offset)
        if self._delegated:
            self._delegated[0].constrain(offset)

    def feed(self, text: str) -> Parsed:
        if self._delegated:
            self._delegated[0].feed(text)
            self._delegate(*self._delegated)
        else:
            self._reader.feed(text)
            self.in_reasoning = self._reader.in_reasoning
        return self._collect()

    def finish(self, *, cut_off: bool) -> Parsed:
        if self._delegated:
            splitter, delegated = self._delegated
            splitter.finish(cut_off=cut_off)
            self._delegate(splitter, delegated)
            self._take_step(delegated.feed("", last=True))
            rest, calls = delegated.finish(cut_off=cut_off)
            self._reader.feed(rest)
            for name, arguments in calls:
                begin, end = CallEvent("begin", name), CallEvent("end")
                self._output.events.extend((begin, CallEvent("arguments", arguments), end))
        self._reader.finish(cut_off=cut_off)
        parsed = self._collect()
        if self._has_calls:
            return parsed
        return parsed._replace(content=parsed.content + self._content.flush())

    def _delegate(self, splitter: ReplyReader, delegated: DelegatedReply) -> None:
        self._output.reasoning.append(_take(splitter.output.reasoning))
        if not self._delegates_reasoning:
            self.in_reasoning = splitter.in_reasoning
        self._take_step(delegated.feed(_take(splitter.output.content)))

    def _take_step(self, step: Step) -> None:
        if self._delegates_reasoning and any(step):
            self.in_reasoning = not (step.content or step.calling)
        self._output.reasoning.append(step.reasoning)
        self._reader.feed(step.content)

    def _collect(self) -> Parsed:
        output, content, reasoning = self._output, "", ""
        if output.content:
            content = _take(output.content)
            if self._skips_breaks:
                content = content.lstrip("\n")
                self._skips_breaks = not content
            if self._trims:
                content = self._content.push(content)
        if output.reasoning:
            reasoning = self._reasoning.push(_take(output.reasoning), skip_leading=True)
        if hidden := self._hidden:
            content = content and hidden.sub("", content)
            reasoning = reasoning and hidden.sub("", reasoning)
        if not output.events:
            return Parsed(content, reasoning)
        events = output.events.copy()
        output.events.clear()
        self._has_calls = self._has_calls or any(event.kind == "end" for event in events)
        return Parsed(content, reasoning, events)


def _take(parts: list[str]) -> str:
    text = "".join(parts)
    parts.clear()
    return text


class _Trimmer:
    """Holds whitespace back until text follows it."""

    def __init__(self) -> None:
        self._pending: list[str] = []
        self._started = False

    def push(self, text: str, *, skip_leading: bool = False) -> str:
        visible = text.rstrip()
        if not visible:
            self._pending.append(text)
            return ""
        released = self.flush() + visible
        self._pending.append(text[len(visible) :])
        was_started, self._started = self._started, True
        return released.lstrip() if skip_leading and not was_started else released

    def flush(self) -> str:
        return _take(self._pending)
