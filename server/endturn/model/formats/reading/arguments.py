"""Convert a call's arguments, written as keywords or as markup, to a JSON object."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from endturn.model.formats.markers import KEY, TYPE, beginnings, words
from endturn.model.formats.reading.cursor import Cursor, MalformedError, Reading, Write
from endturn.model.formats.reading.literals import MAX_DEPTH, LiteralReader, escaped
from endturn.model.formats.schemas import (
    Schema,
    as_literal,
    is_plain_text,
    options_of,
    quoted,
    typed,
    types_of,
)
from endturn.model.formats.tool_format import Markup

_KEYWORD = re.compile(r"[\w.$-]*")
_CDATA_OPEN, _CDATA_CLOSE = "<![CDATA[", "]]>"

Closer = Callable[[], Reading[bool]]
"""Consumes the marker that ends a list of members, and returns whether it was there."""


def read_keywords(cursor: Cursor, write: Write, schema: Schema) -> Reading[None]:
    """Read `key=literal` pairs, and write them as a JSON object."""
    before = "{"
    while True:
        yield from cursor.spaces()
        if not (key := (yield from cursor.run(_KEYWORD))):
            break
        if not ((yield from cursor.marker("=")) or (yield from cursor.marker(":"))):
            raise MalformedError
        yield from cursor.spaces()
        write(f"{before}{quoted(key)}: ")
        before = ", "
        types = types_of(options_of(key, [schema], schema))
        if types.isdisjoint(("string", "other")) and (yield from cursor.peek()) in ('"', "'"):
            parts: list[str] = []  # Some templates put every value in quotes.
            yield from LiteralReader(cursor, parts.append, is_python=True).value()
            write(as_literal(json.loads("".join(parts))) or "".join(parts))
        else:
            yield from LiteralReader(cursor, write, is_python=True).value()
        yield from cursor.marker(",")
    write("{}" if before == "{" else "}")


@dataclass(frozen=True, slots=True)
class MarkupReader:
    """Reads arguments in tags, and writes them as JSON with the types that the schema gives."""

    cursor: Cursor
    write: Write
    style: Markup
    root: Schema

    def members(
        self, parents: list[Schema], closer: Closer, *, is_list: bool = False, depth: int = 0
    ) -> Reading[None]:
        open, close = "[]" if is_list else "{}"
        before = open
        while slots := (yield from self._opening()):
            self.write(before if is_list else f"{before}{quoted(slots[KEY])}: ")
            before = ", "
            yield from self._value(slots, options_of(slots[KEY], parents, self.root), closer, depth)
        yield from self.cursor.marker(self.style.separator)
        self.write(open + close if before == open else close)

    def _opening(self) -> Reading[dict[str, str] | None]:
        style, start = self.style, self.cursor.position
        slots: dict[str, str] = {}
        yield from self.cursor.marker(style.separator)
        if (yield from self.cursor.marker(style.before_key + KEY + style.before_value, slots)):
            return slots
        self.cursor.move_to(start)
        return None

    def _value(
        self, slots: dict[str, str], options: list[Schema], closer: Closer, depth: int
    ) -> Reading[None]:
        cursor, style = self.cursor, self.style
        close = style.after_value.replace(KEY, slots[KEY])
        yield from cursor.take(style.before_value[len(style.before_value.rstrip()) :])
        if options == [{}] and TYPE in slots and slots[TYPE] == dict(style.types).get("string"):
            options = [{"type": "string"}]
        is_text = is_plain_text(options)
        if (style.quotes_strings or not is_text) and (yield from self._literal(close, closer)):
            return
        if style.item and not is_text and (yield from self._nested(options, close, depth)):
            return
        if types_of(options) == {"string"} or (is_text and (yield from self._is_not_null())):
            self.write('"')
            yield from self._text(close, closer, lambda text: self.write(escaped(text)))
            self.write('"')
            return
        parts: list[str] = []
        yield from self._text(close, closer, parts.append)
        text, types = "".join(parts), types_of(options)
        is_empty = style.item and not text.strip() and types in ({"array"}, {"object"})
        self.write(("[]" if "array" in types else "{}") if is_empty else typed(text, options))

    def _is_not_null(self) -> Reading[bool]:
        start = self.cursor.position
        yield from self.cursor.spaces()
        word = yield from self.cursor.peek(len("null"))
        self.cursor.move_to(start)
        return word not in ("null", "None")

    def _literal(self, close: str, closer: Closer) -> Reading[bool]:
        """Try to read a bracketed or quoted value as JSON, since its strings may hold markers."""
        cursor, start = self.cursor, self.cursor.position
        parts: list[str] = []
        yield from cursor.spaces()
        try:
            if (yield from cursor.peek()) in ("{", "[", '"'):
                yield from LiteralReader(cursor, parts.append).value()
                if (yield from self._closes(close, closer)):
                    self.write("".join(parts))
                    return True
        except MalformedError:
            pass
        cursor.move_to(start)
        return False

    def _nested(self, options: list[Schema], close: str, depth: int) -> Reading[bool]:
        start = self.cursor.position
        yield from self.cursor.marker(self.style.nesting)
        first = self.cursor.position
        slots = yield from self._opening()
        self.cursor.move_to(first if slots else start)
        if not slots:
            return False
        if depth > MAX_DEPTH:
            raise MalformedError
        close = close.removeprefix(self.style.nesting)
        is_list = slots[KEY] == self.style.item and "object" not in types_of(options)
        yield from self.members(
            options, lambda: self.cursor.marker(close), is_list=is_list, depth=depth + 1
        )
        if not (yield from self.cursor.marker(close)):
            raise MalformedError
        return True

    def _text(self, close: str, closer: Closer, write: Write) -> Reading[None]:
        cursor = self.cursor
        if self.style.has_cdata and (yield from cursor.take(_CDATA_OPEN)):
            close = _CDATA_CLOSE + close
        space, first = close[: len(close) - len(close.lstrip())], words(close)[0]
        stop = beginnings(space + first, first)
        while (yield from cursor.copy_until(stop, write)):
            start = cursor.position
            if (yield from cursor.take(space + first)) or (yield from cursor.take(first)):
                cursor.move_to(start)
                if (yield from self._closes(close, closer)):
                    return
            write(cursor.advance())
        raise MalformedError

    def _closes(self, close: str, closer: Closer) -> Reading[bool]:
        """Consume a closing marker, but only if another member or the end of the list follows."""
        cursor, start = self.cursor, self.cursor.position
        if not (yield from cursor.marker(close)):
            return False
        end = cursor.position
        if not (closes := bool((yield from self._opening()))):
            yield from cursor.marker(self.style.separator)
            closes = yield from closer()
        cursor.move_to(end if closes else start)
        return closes
