"""Split a reply, as it arrives, into its thought, its answer and its tool calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from endturn.generation.decode.delegation import DelegatedReply
from endturn.model.formats import OutputFormat, ToolCall, ToolFormat
from endturn.model.formats.delegate import DelegatedTools, Step

__all__ = ["Parsed", "ReplyParser", "ToolCall", "needs_parser"]

Event = dict[str, Any]


@dataclass(slots=True)
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def needs_parser(
    format: OutputFormat, prompt_tail: str, tools: Sequence[Mapping[str, Any]]
) -> bool:
    always = _framing(format) or format.delegates_reasoning
    return bool(tools or always) or format.thought_after(prompt_tail) != "over"


class ReplyParser:
    """The thought and the answer stream. Calls are held from the first marker to the end.

    Only then is it certain whether a closing marker was one, or stood inside an argument.
    Text passes our reading of thoughts, a delegate and our reading of calls, where each applies.
    """

    def __init__(
        self,
        format: OutputFormat,
        prompt_tail: str,
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._tools = format.tools if tools and isinstance(format.tools, ToolFormat) else None
        self._delegated: DelegatedReply | None = None
        self._delegates_reasoning = format.delegates_reasoning
        theirs = tools if isinstance(format.tools, DelegatedTools) else ()
        if format.delegate and (theirs or format.delegates_reasoning):
            self._delegated = DelegatedReply(format.delegate, prompt_tail, theirs, variables or {})
        self._schemas = {
            t["function"]["name"]: t["function"].get("parameters") or {} for t in tools
        }
        self._framing = _framing(format)
        self._thoughts: _Splitter | None = None
        self._thinks_once = not (format.reasoning and format.reasoning.reopen)
        self._answer: _Splitter | None = None
        self._held: list[str] | None = None
        self._reasoning = _Trimmer()
        self._content = _Trimmer()

        thought = format.thought_after(prompt_tail)
        self.in_reasoning = thought == "open"
        # Line breaks after a thought are the format's, even if the prompt closed the thought.
        self._skips_breaks = format.reasoning is not None
        if format.reasoning and thought != "over":
            self._thoughts = _Splitter(format.reasoning.start, close=format.reasoning.close)
            self._thoughts.split(format.reasoning.open if self.in_reasoning else "")
        if self._tools or self._framing:
            start = self._tools.start.pattern if self._tools else None
            self._answer = _Splitter(start, dropped=self._framing)

    def feed(self, text: str) -> Parsed:
        parsed = Parsed()
        if self._thoughts is None:
            self._delegate(text, parsed)
            return parsed
        events = self._thoughts.split(text)
        self._take_thoughts(events, parsed)
        if self._thinks_once and events and not self.in_reasoning:
            self._end_thoughts(parsed)
        return parsed

    def finish(self, *, cut_off: bool) -> Parsed:
        parsed = Parsed()
        self._end_thoughts(parsed)
        if self._delegated:
            self._take_step(self._delegated.feed("", last=True), parsed)
            rest, parsed.calls = self._delegated.finish(cut_off=cut_off)
            self._take_answer(rest, parsed)
        if self._answer:
            self._take_content(self._answer.finalize()[1], parsed)
        rest = "".join(self._held or ())
        if self._tools and rest:
            parsed.calls, rest = self._tools.read(rest, self._schemas, cut_off=cut_off)
        parsed.content += self._content.push(re.sub(self._framing, "", rest))
        if not parsed.calls:
            parsed.content += self._content.flush()
        return parsed

    def _end_thoughts(self, parsed: Parsed) -> None:
        if splitter := self._thoughts:
            self._thoughts = None
            self._take_thoughts(splitter.finalize()[1], parsed)

    def _take_thoughts(self, events: list[Event], parsed: Parsed) -> None:
        for event in events:
            if event["field"] == "outside":
                self._delegate(event.get("text", ""), parsed)
            elif event["type"] == "region_chunk":
                parsed.reasoning += self._reasoning.push(event["text"], skip_leading=True)
            else:
                self.in_reasoning = event["type"] == "region_open"
                if not self.in_reasoning:
                    self._reasoning.push("\n")  # It parts this thought from any next one.

    def _delegate(self, text: str, parsed: Parsed) -> None:
        if self._delegated:
            self._take_step(self._delegated.feed(text), parsed)
        else:
            self._take_answer(text, parsed)

    def _take_step(self, step: Step, parsed: Parsed) -> None:
        if self._delegates_reasoning and any(step):
            self.in_reasoning = not (step.content or step.calling)
        parsed.reasoning += self._reasoning.push(step.reasoning, skip_leading=True)
        self._take_answer(step.content, parsed)

    def _take_answer(self, text: str, parsed: Parsed) -> None:
        if self._skips_breaks:
            text = text.lstrip("\n")
            self._skips_breaks = not text
        if self._held is not None:
            self._held.append(text)
        elif self._answer is None:
            parsed.content += self._content.push(text) if self._delegated else text
        else:
            events = self._answer.split(text)
            if events and events[-1]["field"] == "inside":
                events += self._answer.finalize()[1]
                self._answer = None
            self._take_content(events, parsed)

    def _take_content(self, events: list[Event], parsed: Parsed) -> None:
        inside = ""
        for event in events:
            if event["field"] == "outside":
                parsed.content += self._content.push(event.get("text", ""))
            elif event["type"] == "region_close":
                self._held = [event["value"], inside]
            else:
                inside += event.get("text", "")


class _Splitter(ResponseParser):  # type: ignore[misc]
    """Sorts text into what is inside a marked region and what is outside."""

    _buffer: str
    _pos: int

    def __init__(self, start: str | None, *, close: str = "", dropped: str = "") -> None:
        fields: dict[str, Any] = {"outside": {"close_pattern": dropped} if dropped else {}}
        if start:
            fields["inside"] = {"open_pattern": f"(?P<marker>{start})", "transform": "{marker}"}
            fields["inside"] |= {"close": close} if close else {}
        # The anchor is required, though it is only looked for in a prefix.
        super().__init__({"start_anchor": "\n", "fields": fields}, prefix="")

    def split(self, text: str) -> list[Event]:
        events: list[Event] = self.feed(text)
        # ResponseParser copies all that it has seen at every step, which is quadratic. Keeping
        # one spent character stops a pattern for the start of the text from matching again.
        if self._pos > 1:
            self._buffer, self._pos, self._body = self._buffer[self._pos - 1 :], 1, ""
        return events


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
        text = "".join(self._pending)
        self._pending.clear()
        return text


def _framing(format: OutputFormat) -> str:
    return format.reasoning.framing if format.reasoning else ""
