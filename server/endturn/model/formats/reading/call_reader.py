"""Read the tool calls at the current position of a reply, and report them as they arrive."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from endturn.model.formats.markers import MARKER, NAME, pieces, words
from endturn.model.formats.reading.arguments import MarkupReader, read_keywords
from endturn.model.formats.reading.cursor import Cursor, MalformedError, Reading, Write
from endturn.model.formats.reading.literals import LiteralReader
from endturn.model.formats.schemas import Schema, as_json
from endturn.model.formats.tool_format import (
    CallEvent,
    CallSite,
    CallSyntax,
    Envelope,
    Json,
    Markup,
    ToolFormat,
)

# Models mix up the keys of their own format with those of the API.
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")


@dataclass(slots=True)
class CallReader:
    cursor: Cursor
    format: ToolFormat
    schemas: Mapping[str, Schema]
    report: Callable[[CallEvent], object]
    write_text: Write
    undecided_from: int | None = None
    """The offset from which the text may belong to a call that has not ended yet."""
    _site: CallSite = field(init=False)
    _name: str = ""
    _unsent: list[str] = field(default_factory=list)
    _has_begun: bool = False

    def read(self, *, at_start: bool) -> Reading[bool]:
        """Return False if no call starts here. A call that turns out malformed becomes text."""
        self.undecided_from = self.cursor.position
        is_found = yield from self._read_any_syntax(at_start)
        self.undecided_from = None
        return is_found

    def _read_any_syntax(self, at_start: bool) -> Reading[bool]:
        cursor, start = self.cursor, self.cursor.position
        for syntax in self.format.syntaxes:
            for opener in syntax.openers:
                if not (at_start or syntax.trigger(opener)):
                    continue
                if (yield from cursor.marker(opener)) and (
                    yield from self._read_calls(syntax, start)
                ):
                    return True
                cursor.move_to(start)
        return False

    def _read_calls(self, syntax: CallSyntax, start: int) -> Reading[bool]:
        cursor, count = self.cursor, 0
        while True:
            self._name, self._unsent, self._has_begun = "", [], False
            self.undecided_from, self._site = start, CallSite(start, syntax, is_first=not count)
            try:
                yield from self._call(syntax)
            except MalformedError:
                if not (self._has_begun or self._unsent):
                    break
                self.report(CallEvent("abandon", site=self._site))
                # This text is not searched again, since a marker inside its strings is not a call.
                self.write_text(cursor.since(start))
                return True
            self.report(CallEvent("end"))
            start, count = cursor.position, count + 1
            for separator in (syntax.separator, ",", ";"):
                if separator and separator.strip() and (yield from cursor.marker(separator)):
                    break
        cursor.move_to(start)
        if count:
            yield from cursor.marker(syntax.close, may_end=True)
        return count > 0

    def _call(self, syntax: CallSyntax) -> Reading[None]:
        envelope = syntax.envelope
        head, tail = envelope[:2] if envelope else (syntax.head, syntax.tail)
        slots: dict[str, str] = {}
        if not (yield from self.cursor.marker(head, slots, names=self.schemas)):
            raise MalformedError
        if envelope:
            yield from self._envelope(envelope, syntax)
        else:
            self._set_name(slots[NAME], syntax)
            yield from self._arguments(syntax)
        if not ((yield from self._tail(tail, head)) and self._name):
            raise MalformedError
        self._write("" if self._has_begun or self._unsent else "{}")

    def _set_name(self, name: object, syntax: CallSyntax) -> None:
        # Without a marker, only a known name shows that this is a call. Other text is an answer,
        # which must not be held back.
        if self._name or not isinstance(name, str):
            raise MalformedError
        if not (name in self.schemas or syntax.is_marked):
            raise MalformedError
        self._name = name

    def _write(self, fragment: str) -> None:
        if not self._has_begun:
            self._unsent.append(fragment)
            if not self._name:
                return
            self._has_begun, fragment = True, "".join(self._unsent)
            self.report(CallEvent("begin", self._name, site=self._site))
        if fragment:
            self.report(CallEvent("arguments", fragment, self.cursor.position))

    def _arguments(self, syntax: CallSyntax) -> Reading[None]:
        cursor, style = self.cursor, syntax.arguments
        schema = self.schemas.get(self._name, {})
        yield from cursor.spaces()
        if (yield from cursor.peek()) == "{":  # A grammar may fall back to JSON in any style.
            if not isinstance(style, Json):
                style = Json()
                self._site = self._site._replace(syntax=replace(syntax, arguments=style))
            yield from LiteralReader(cursor, self._write, style.quote).value()
        elif isinstance(style, Json):
            raise MalformedError
        elif isinstance(style, Markup):
            reader = MarkupReader(cursor, self._write, style, schema)
            yield from reader.members([schema], lambda: self._tail(syntax.tail, syntax.head))
        else:
            yield from read_keywords(cursor, self._write, schema)

    def _tail(self, tail: str, head: str) -> Reading[bool]:
        cursor, start = self.cursor, self.cursor.position
        if (yield from cursor.marker(tail, may_end=True)):
            return True
        # Models forget the outer of two closing tags when they go on to the next call.
        inner = "".join(pieces(tail)[:-1])
        if MARKER.search(inner) and (yield from cursor.marker(inner)):
            end = cursor.position
            if (yield from cursor.marker("".join(words(head)[:1]) or tail)):
                cursor.move_to(end)
                return True
        cursor.move_to(start)
        return False

    def _envelope(self, envelope: Envelope, syntax: CallSyntax) -> Reading[None]:
        cursor = self.cursor
        if not (yield from cursor.marker("{")):
            raise MalformedError
        while not (yield from cursor.marker("}")):
            key = yield from self._whole(LiteralReader.key)
            if not (yield from cursor.marker(":")):
                raise MalformedError
            has_arguments = self._has_begun or bool(self._unsent)
            if key in (envelope.name_key, "name"):
                self._set_name((yield from self._whole(LiteralReader.value)), syntax)
            elif key in (envelope.arguments_key, *_ARGUMENT_KEYS) and not has_arguments:
                yield from self._enveloped_arguments(syntax)
            elif has_arguments or key in envelope.keys or key in _OTHER_KEYS:
                yield from self._whole(LiteralReader.value)
            else:
                raise MalformedError
            yield from cursor.marker(",")

    def _enveloped_arguments(self, syntax: CallSyntax) -> Reading[None]:
        yield from self.cursor.spaces()
        if (yield from self.cursor.peek()) != '"':
            yield from self._arguments(syntax)
            return
        # Some models copy the API, where arguments are a string.
        arguments = as_json(str((yield from self._whole(LiteralReader.value)))) or ""
        if not arguments.startswith("{"):
            raise MalformedError
        self._write(arguments)

    def _whole(self, read: Callable[[LiteralReader], Reading[None]]) -> Reading[object]:
        parts: list[str] = []
        yield from self.cursor.spaces()
        yield from read(LiteralReader(self.cursor, parts.append))
        value: object = json.loads("".join(parts), parse_int=float)
        return value
