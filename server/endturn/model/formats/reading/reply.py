"""Split a reply, piece by piece, into its reasoning, its answer and its tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from endturn.model.formats.markers import beginnings, words
from endturn.model.formats.output import Framing, ReasoningFormat
from endturn.model.formats.reading.call_reader import CallReader
from endturn.model.formats.reading.cursor import Cursor, Reading
from endturn.model.formats.schemas import Schema
from endturn.model.formats.tool_format import CallEvent, ToolFormat

_FENCES = {"`": re.compile("`*"), "~": re.compile("~*")}
_LINE_START = re.compile(r"(?:\A|\n)[ \t]*\Z")
_LOOK_BACK = 16


@dataclass(slots=True)
class ReaderOutput:
    """What a reader has found so far. Its owner empties the lists."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    events: list[CallEvent] = field(default_factory=list)


class ReplyReader:
    """Reads a reply as a series of messages, each either reasoning or an answer with any calls."""

    def __init__(
        self,
        *,
        tools: ToolFormat | None = None,
        schemas: Mapping[str, Schema] | None = None,
        reasoning: ReasoningFormat | None = None,
        framing: Framing | None = None,
        in_reasoning: bool = False,
    ) -> None:
        self.output = ReaderOutput()
        self.in_reasoning = in_reasoning
        self._cursor = Cursor()
        self._write = self.output.content.append
        self._reasoning = reasoning
        self._calls = tools and CallReader(
            self._cursor, tools, schemas or {}, self.output.events.append, self._write
        )
        self._opens, self._closes = (framing.opens, framing.closes) if framing else ((), ())
        if reasoning and reasoning.reopen:
            self._closes += (reasoning.close, reasoning.reopen)
        markers = (*self._closes, *(tools.triggers if tools else ()))
        self._stop = beginnings(*(words(m)[0] for m in markers), *(_FENCES if markers else ()))
        self._reading = self._read()
        next(self._reading)

    @property
    def undecided_from(self) -> int | None:
        """The offset from which the text may belong to a call that has not ended yet."""
        return self._calls.undecided_from if self._calls else None

    def feed(self, piece: str) -> None:
        if self._cursor.push(piece):
            next(self._reading)

    def finish(self, *, cut_off: bool) -> None:
        self._cursor.ended, self._cursor.cut_off = True, cut_off
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        cursor, reasoning = self._cursor, self._reasoning
        while not cursor.is_over:
            if reasoning and self.in_reasoning:
                yield from self._read_reasoning(reasoning)
                reasoning = reasoning if reasoning.reopen else None
            elif reasoning and (yield from cursor.marker(reasoning.open)):
                self.in_reasoning = True
            elif reasoning and not reasoning.reopen and (yield from cursor.marker(reasoning.close)):
                reasoning = None  # Some models skip reasoning by writing only its closing marker.
            elif not (yield from self._any_of(self._closes)):
                yield from self._answer()

    def _read_reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        cursor, write = self._cursor, self.output.reasoning.append
        while (yield from cursor.copy_until(beginnings(words(reasoning.close)[0]), write)):
            if (yield from cursor.marker(reasoning.close)):
                self.in_reasoning = False
                write("\n")  # This separates it from any later reasoning.
                return
            write(cursor.advance())

    def _answer(self) -> Reading[None]:
        """Read an answer and its calls, up to the end of the message."""
        cursor, calls = self._cursor, self._calls
        if calls and (yield from calls.read(at_start=True)):
            pass
        elif (yield from self._any_of(self._opens)) and calls:
            yield from calls.read(at_start=True)
        start = cursor.position
        while (yield from cursor.copy_until(self._stop, self._write)):
            if calls and (yield from calls.read(at_start=False)):
                start = cursor.position
            elif (yield from self._any_of(self._closes)):
                return
            elif (yield from cursor.peek()) in _FENCES:
                yield from self._code(cursor.since(max(start, cursor.position - _LOOK_BACK)))
            else:
                self._write(cursor.advance())

    def _code(self, before: str) -> Reading[None]:
        """Copy a fenced block, or the start of a backtick span, in which markers are plain text."""
        cursor, write = self._cursor, self._write
        character = yield from cursor.peek()
        fence = yield from cursor.run(_FENCES[character])
        write(fence)
        if len(fence) < 3 or not _LINE_START.search(before):
            if character == "`" and before[-1:] in " \n(" and (yield from cursor.peek()):
                write(cursor.advance())
            return
        while (yield from cursor.copy_until(beginnings(character), write)):
            run = yield from cursor.run(_FENCES[character])
            write(run)
            if len(run) >= len(fence) and not (yield from cursor.peek()).isalnum():
                return

    def _any_of(self, markers: tuple[str, ...]) -> Reading[bool]:
        for marker in markers:
            if (yield from self._cursor.marker(marker)):
                return True
        return False
