"""Convert a call's arguments, written as keywords or as markup, to a JSON object.

Both readers return the last fragment unwritten, since only the call's end shows it to be the last.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from endturn.model.formats.markers import KEY, TYPE
from endturn.model.formats.reading.cursor import Cursor, MalformedError, Reading, Write
from endturn.model.formats.reading.damage import ignore, repeats, sees
from endturn.model.formats.reading.literals import MAX_DEPTH, WORD, LiteralReader, escaped
from endturn.model.formats.reading.tags import Rereads, Tags
from endturn.model.formats.reading.value_text import read_text
from endturn.model.formats.schemas import (
    Schema,
    allows,
    declared_keys,
    is_plain_text,
    listed_values,
    options_of,
    quoted,
    typed,
    types_of,
)
from endturn.model.formats.tool_format import CallSyntax, Markup

_KEYWORD = re.compile(r"[\w.$-]*")


@dataclass(slots=True)
class _Given:
    """The arguments so far, with the place of each value in the reply."""

    cursor: Cursor
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)

    def add(self, key: str, start: int) -> None:
        """Note a value that ends here. A second one for the same key must equal the first."""
        cursor, end = self.cursor, self.cursor.position
        first = self.spans.setdefault(key, (start, end))
        if first != (start, end):
            again = cursor.since(start)
            cursor.move_to(first[1])
            is_same = cursor.since(first[0]).strip() == again.strip()
            cursor.move_to(end)
            if not is_same:
                raise MalformedError


def read_keywords(cursor: Cursor, write: Write, syntax: CallSyntax, schema: Schema) -> Reading[str]:
    """Read `key=literal` pairs, and write them as a JSON object."""
    given = _Given(cursor)
    while True:
        yield from cursor.spaces()
        if not (key := (yield from cursor.run(_KEYWORD))):
            return "}" if given.spans else "{}"
        if not ((yield from cursor.marker("=")) or (yield from cursor.marker(":"))):
            raise MalformedError
        yield from cursor.spaces()
        start, sink = cursor.position, ignore if key in given.spans else write
        sink(f"{', ' if given.spans else '{'}{quoted(key)}: ")
        reader = LiteralReader(cursor, sink, is_python=True, endings=syntax.endings)
        yield from _keyword_value(reader, options_of(key, [schema], schema))
        given.add(key, start)
        yield from cursor.marker(",")


def _keyword_value(reader: LiteralReader, options: list[Schema]) -> Reading[None]:
    first = yield from reader.cursor.peek()
    if first in ('"', "'") and not allows(options, '"'):
        parts: list[str] = []  # Some templates put every value in quotes.
        yield from replace(reader, write=parts.append).value()
        reader.write(typed(json.loads("".join(parts)), options))
    elif first.isdecimal() and not allows(options, first):
        reader.write(quoted((yield from reader.cursor.run(WORD))))
    else:
        yield from reader.value()


@dataclass(frozen=True, slots=True)
class MarkupReader:
    """Reads arguments in tags, and writes them as JSON with the types that the schema gives."""

    cursor: Cursor
    write: Write
    syntax: CallSyntax
    style: Markup
    root: Schema
    rereads: Rereads

    def members(
        self,
        parents: list[Schema],
        closer: Callable[[], Reading[bool]],
        *,
        is_list: bool = False,
        depth: int = 0,
    ) -> Reading[str]:
        """Read members up to `closer`, which consumes the markup that ends them if it is next."""
        cursor, given = self.cursor, _Given(self.cursor)
        declared = {self.style.item: False} if is_list else declared_keys(parents, self.root)

        def describes(key: str) -> bool:
            return not is_list and options_of(key, parents, self.root) != [{}]

        tags = Tags(cursor, self.syntax, self.style, closer, declared, given.spans, describes)
        open, close = "[]" if is_list else "{}"
        while slots := (yield from tags.opening()):
            if is_list and slots[KEY] != self.style.item:
                raise MalformedError
            key = str(len(given.spans)) if is_list else slots[KEY]
            reader = replace(self, write=ignore) if key in given.spans else self
            reader.write((", " if given.spans else open) + ("" if is_list else f"{quoted(key)}: "))
            yield from tags.start_value(slots[KEY], is_item=is_list)
            start, options = cursor.position, options_of(key, parents, self.root)
            yield from reader._value(tags, self._labelled(options, slots.get(TYPE)), depth)
            given.add(key, start)
        yield from cursor.marker(self.style.separator)
        return close if given.spans else open + close

    def _labelled(self, options: list[Schema], label: str | None) -> list[Schema]:
        """Narrow a value's alternatives by the model's own label of its type, where they agree."""
        labels, types = dict(self.style.types), types_of(options)
        if label not in labels.values() or listed_values(options):
            return options
        meant = [
            kind
            for kind in labels
            if labels[kind] == label and not types.isdisjoint((kind, "other"))
        ]
        if meant != ["string"]:
            return [{"type": meant}] if meant and not is_plain_text(options) else options
        # Under a grammar, a string is in quotes unless its schema is plain text.
        is_plain = "other" in types or is_plain_text(options)
        return [{"type": "string"} | ({} if is_plain else {"format": "quoted"})]

    def _value(self, tags: Tags, options: list[Schema], depth: int) -> Reading[None]:
        style, types, is_text = self.style, types_of(options), is_plain_text(options)
        if (style.quotes_strings or not is_text) and (yield from self._literal(tags, options)):
            return
        if style.item and not is_text and (yield from self._nested(tags, options, depth)):
            return
        if types == {"string"} or (is_text and (yield from self._is_not_null())):
            write = self.write
            write('"')
            yield from read_text(tags, self.rereads, lambda text: write(escaped(text)))
            write('"')
            return
        parts: list[str] = []
        yield from read_text(tags, self.rereads, parts.append)
        text = "".join(parts)
        is_empty = style.item and not text.strip() and types in ({"array"}, {"object"})
        self.write(("[]" if "array" in types else "{}") if is_empty else typed(text, options))

    def _is_not_null(self) -> Reading[bool]:
        start = self.cursor.position
        yield from self.cursor.spaces()
        word = yield from self.cursor.peek(len("null"))
        self.cursor.move_to(start)
        return word not in ("null", "None")

    def _literal(self, tags: Tags, options: list[Schema]) -> Reading[bool]:
        """Try to read a bracketed or quoted value as JSON, since its strings may hold markers."""
        cursor, start = self.cursor, self.cursor.position
        parts: list[str] = []
        yield from cursor.spaces()
        first = yield from cursor.peek()
        try:
            if first == '"' or (first in ("{", "[") and allows(options, first)):
                yield from LiteralReader(cursor, parts.append).value()
                if (yield from cursor.marker(tags.close)) and (yield from tags.is_boundary()):
                    self.write("".join(parts))
                    return True
        except MalformedError:
            pass
        cursor.move_to(start)
        return False

    def _nested(self, tags: Tags, options: list[Schema], depth: int) -> Reading[bool]:
        cursor, style, start = self.cursor, self.style, self.cursor.position
        slots: dict[str, str] = {}
        if (yield from cursor.marker(style.nesting)):
            yield from repeats(cursor, style.nesting)
        elif allows(options, '"'):
            return False
        if not (yield from sees(cursor, cursor.marker(tags.opener, slots))):
            cursor.move_to(start)
            return False
        if depth > MAX_DEPTH:
            raise MalformedError
        close = tags.close.removeprefix(style.nesting)
        is_list = slots[KEY] == style.item and "object" not in types_of(options)
        parts: list[str] = []
        last = yield from replace(self, write=parts.append).members(
            options, lambda: cursor.marker(close), is_list=is_list, depth=depth + 1
        )
        if not (yield from cursor.marker(close)):
            raise MalformedError
        self.write("".join(parts) + last)
        return True
