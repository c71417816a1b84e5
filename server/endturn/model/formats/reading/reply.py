"""Split a reply, piece by piece, into its reasoning, its answer and its tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from endturn.model.formats.markers import MARKER, MarkerTokens, words
from endturn.model.formats.output import Framing, ReasoningFormat
from endturn.model.formats.reading.call_reader import CallReader
from endturn.model.formats.reading.code_blocks import CodeBlocks
from endturn.model.formats.reading.cursor import Cursor, Reading, Write
from endturn.model.formats.reading.damage import ignore
from endturn.model.formats.reading.last_calls import LastCalls
from endturn.model.formats.reading.reply_markers import reply_markers
from endturn.model.formats.schemas import Schema
from endturn.model.formats.tool_format import CallEvent, ToolFormat

OPENING_BACKTICKS = re.compile(r"(?:\A|[\s(])``?\Z")
_SPAN_END = re.compile(r"`|\n[ \t]*\n")
_BEFORE_A_WORD, _AFTER_A_WORD = frozenset(" \n\"'`(*"), frozenset(" \"'`)*.,:;?!")
_NOTHING = re.compile("(?!)")
_MAX_HEADER_LENGTH = 128


@dataclass(slots=True)
class ReaderOutput:
    """What a reader has found so far. Its owner empties the lists."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    events: list[CallEvent] = field(default_factory=list)


@dataclass(slots=True)
class _Message:
    """What the text of one message has shown so far."""

    start: int
    seen: int
    """The offset up to which `blocks` has been given the text."""
    blocks: CodeBlocks = field(default_factory=CodeBlocks)
    in_span: bool = False
    """Whether a call began right after a backtick that is still open."""
    quotes_call: bool = False
    """Whether a call's opening marker was spelt out, so that its inner markers are text too."""
    shows_markers: bool = False
    """Whether a marker stayed text, so that a closing marker may belong to it."""


class ReplyReader:
    """Reads a reply as a series of messages, each either reasoning or an answer with any calls."""

    def __init__(
        self,
        *,
        tools: ToolFormat | None = None,
        schemas: Mapping[str, Schema] | None = None,
        reasoning: ReasoningFormat | None = None,
        framing: Framing | None = None,
        turn_header: str = "",
        tokens: MarkerTokens | None = None,
        in_reasoning: bool = False,
        has_reasoned: bool = False,
        shows_broken_calls: bool = True,
    ) -> None:
        """Without `tokens`, a marker counts however it is split into pieces.

        Without `shows_broken_calls`, the answer ends where a call that cannot be read begins.
        """
        self.output = ReaderOutput()
        self.in_reasoning = in_reasoning
        self._has_reasoned = has_reasoned
        self._shows_broken_calls = shows_broken_calls
        self._reasoning = reasoning
        self._cursor = cursor = Cursor(tokens)
        self._markers = reply_markers(
            tools, reasoning, framing or Framing(), turn_header, tokens and tokens.pattern.pattern
        )
        self._new_calls = tools and partial(CallReader, cursor, tools, schemas or {})
        self._calls = self._new_calls and self._new_calls(self.output.events.append, self._broken)
        self._message = _Message(0, 0)
        self._broken_to = 0
        self._step: int | None = 0
        """The offset at which the reader began to decide something. None while it copies text."""
        self._reading = self._read()
        next(self._reading)

    @property
    def undecided_from(self) -> int | None:
        """The offset from which the text may belong to a call that has not ended yet."""
        if not self._calls:
            return None
        if self._calls.undecided_from is not None:
            return self._calls.undecided_from
        start = self._cursor.position if self._step is None else self._step
        return start if start < self._cursor.length and not self._cursor.ended else None

    def constrain(self, offset: int) -> None:
        """From an offset on, read as a grammar does: by the template's form, and by text alone."""
        self._cursor.constrained_from = offset

    def feed(self, piece: str) -> None:
        if self._cursor.push(piece):
            next(self._reading)

    def finish(self, *, cut_off: bool) -> None:
        self._cursor.ended, self._cursor.cut_off = True, cut_off
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while (yield from self._begin_message()):
            if self._reasoning and self.in_reasoning:
                yield from self._read_reasoning()
                self._has_reasoned = True
            elif (yield from self._reasoning_marker(self._markers.reasoning_opens)):
                self.in_reasoning = True
            elif (yield from cursor.any_of(self._markers.answer_closes)):
                pass
            elif (yield from self._reasoning_marker(self._markers.reasoning_close)):
                self._has_reasoned = True  # Some models skip reasoning with only this marker.
            else:
                yield from self._read_answer()

    def _begin_message(self) -> Reading[bool]:
        """Forget the text so far, and return whether there is more."""
        start = self._step = self._cursor.position
        self._message = _Message(start, start)
        return bool((yield from self._cursor.peek()))

    def _reasoning_marker(self, markers: tuple[str, ...]) -> Reading[bool]:
        """Consume a marker of reasoning at the start of a message."""
        if not (self._has_reasoned and self._reasoning and not self._reasoning.reopen):
            return (yield from self._cursor.any_of(markers))
        # The format has no place for it now, so it must not be something that an answer could say.
        if self._cursor.constrained or not any(map(MARKER.search, markers)):
            return False
        return (yield from self._stray(markers))

    def _read_reasoning(self) -> Reading[None]:
        cursor, markers, write = self._cursor, self._markers, self.output.reasoning.append
        last = self._new_calls and LastCalls(cursor, markers, self._new_calls)
        yield from cursor.any_of(markers.reasoning_opens)  # The prompt may have opened it too.
        while (yield from self._scan(markers.reasoning_stops, write)):
            if not cursor.constrained and (yield from self._is_inline_code()):
                self._copy(write)
            elif (yield from self._ends_reasoning()):
                self.in_reasoning = False
                write("\n")  # This separates it from any later reasoning.
                return
            elif last and (stop := (yield from self._call_stop())) and (yield from last.read(stop)):
                self.output.events += last.events
                self.output.reasoning += last.broken
            elif not (cursor.token and (yield from self._stray(markers.reasoning_opens))):
                self._copy(write)

    def _ends_reasoning(self) -> Reading[bool]:
        """Consume the closing marker, or see a marker that shows that the model left it out."""
        cursor, start = self._cursor, self._cursor.position
        if (yield from cursor.any_of(self._markers.reasoning_close)):
            return True
        if cursor.constrained or not (yield from cursor.any_of(self._markers.after_reasoning)):
            return False
        cursor.move_to(start)
        return True

    def _is_inline_code(self) -> Reading[bool]:
        """Whether a token, or the marker that closes reasoning, stands alone between backticks."""
        if not self._follows_backtick():
            return False
        marker = self._cursor.token or self._markers.reasoning_close[0].strip()
        return (yield from self._cursor.peek(len(marker) + 1)) == marker + "`"

    def _read_answer(self) -> Reading[None]:
        """Read an answer and its calls, up to the end of the message."""
        cursor, markers, write = self._cursor, self._markers, self.output.content.append
        if not (yield from self._read_calls(at_start=True)) and (yield from self._header()):
            if self.in_reasoning:
                return
            yield from self._begin_message()
            yield from self._read_calls(at_start=True)
        while (yield from self._scan(markers.answer_stops, write)):
            if (yield from self._is_in_code()):
                if (yield from cursor.any_of(markers.message_ends)):
                    return
                self._copy(write)
            elif (yield from self._read_calls(at_start=False)):
                pass
            elif (yield from cursor.any_of(markers.answer_closes)):
                return
            elif cursor.constrained:
                self._copy(write)
            elif (yield from self._starts_message()):
                return
            elif not (cursor.token and (yield from self._skip_stray_token())):
                self._copy(write)

    def _header(self) -> Reading[bool]:
        """Consume a message's header, even one with words that the template never writes."""
        cursor, markers, start = self._cursor, self._markers, self._cursor.position
        if (yield from cursor.any_of(markers.answer_opens)):
            return True
        yield from cursor.spaces()
        header, is_header = "", bool((yield from cursor.sees(markers.header_stops)))
        while is_header and not (yield from cursor.take(markers.header_end)):
            header += (character := cursor.advance())
            is_header = bool(character) and len(header) < _MAX_HEADER_LENGTH
        if not is_header or any(end in header for end in markers.message_ends):
            cursor.move_to(start)
            return (yield from cursor.any_of(markers.unended_header))
        self.in_reasoning = set(words(markers.reasoning_opens[0])[:-1]) <= set(words(header))
        return True

    def _starts_message(self) -> Reading[bool]:
        """Consume a marker that starts reasoning or another answer in the middle of an answer."""
        if (yield from self._cursor.any_of(self._markers.headers)):
            return True
        if self._previous_character() in _BEFORE_A_WORD - {"\n"}:
            return False  # In a sentence, this begins an example.
        opens = tuple(filter(self._cursor.has_token, self._markers.reasoning_opens))
        self.in_reasoning = yield from self._stray(opens)
        return self.in_reasoning

    def _read_calls(self, *, at_start: bool) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.position
        if not self._calls:
            return False
        yield from cursor.spaces()
        stop = yield from self._call_stop()
        cursor.move_to(start)
        if self._message.quotes_call or not (stop or at_start or cursor.token):
            return False
        if not (yield from self._calls.read(at_start=at_start)):
            return False
        self._step = cursor.position
        is_broken = self._broken_to > start
        if is_broken and not self._shows_broken_calls:  # Nothing shows where the call's rest ends.
            yield from cursor.copy_until(_NOTHING, ignore)
        while not is_broken and (yield from cursor.any_of(self._markers.call_closes)):
            pass
        self._message = _Message(cursor.position, cursor.position, shows_markers=is_broken)
        return True

    def _call_stop(self) -> Reading[str]:
        """Return the text here with which a call may start, unless it is part of a quotation."""
        cursor, message = self._cursor, self._message
        stop = yield from cursor.sees(self._markers.call_stops)
        if cursor.has_token(stop):
            message.quotes_call = cursor.is_spelt(stop, cursor.position)
        return "" if message.quotes_call else stop

    def _broken(self, text: str) -> None:
        self._broken_to = self._cursor.position
        if self._shows_broken_calls:
            self.output.content.append(self._cursor.visible(text))

    def _is_in_code(self) -> Reading[bool]:
        cursor, message = self._cursor, self._message
        text, message.seen = cursor.since(message.seen), cursor.position
        message.blocks.add(text)
        if message.in_span and not _SPAN_END.search(text):
            return True
        message.in_span = False
        if message.blocks.is_open:
            return True
        if not self._follows_backtick():
            return False
        message.in_span = bool((yield from cursor.sees(self._markers.call_stops)))
        return message.in_span or not cursor.token or (yield from self._is_inline_code())

    def _follows_backtick(self) -> bool:
        start = max(self._message.start, self._cursor.position - len(" ``"))
        before = self._cursor.since(start)
        return bool(OPENING_BACKTICKS.search(before))

    def _skip_stray_token(self) -> Reading[bool]:
        """Consume a closing marker that closes nothing, or the first of two equal call openers."""
        cursor, markers, start = self._cursor, self._markers, self._cursor.position
        if (token := cursor.token) in markers.call_stops and (yield from cursor.marker(token * 2)):
            cursor.move_to(start + len(token))
            return True
        if self._message.shows_markers:
            return False
        return (yield from self._stray(markers.reasoning_close + markers.call_closes))

    def _stray(self, markers: tuple[str, ...]) -> Reading[bool]:
        """Consume a marker that is out of place, unless it stands as a word in a sentence."""
        cursor, start = self._cursor, self._cursor.position
        before = self._previous_character()
        if not (yield from cursor.any_of(markers)):
            return False
        if before in _BEFORE_A_WORD and (yield from cursor.peek()) in _AFTER_A_WORD:
            cursor.move_to(start)
            return False
        return True

    def _previous_character(self) -> str:
        position = self._cursor.position
        return self._cursor.since(position - 1) if position > self._message.start else "\n"

    def _scan(self, stops: tuple[str, ...], write: Write) -> Reading[bool]:
        self._step = None
        is_found = yield from self._cursor.scan(stops, write)
        self._step = self._cursor.position
        return is_found

    def _copy(self, write: Write) -> None:
        """Write the token or the character here as text."""
        cursor = self._cursor
        token = cursor.token
        text = cursor.visible(cursor.advance(len(token) or 1))
        self._message.shows_markers |= bool(token and text)
        write(text)
