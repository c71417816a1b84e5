"""Recognize the tags around arguments that are written as markup."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from endturn.model.formats.markers import KEY, MARKER, TYPE, words
from endturn.model.formats.reading.cursor import Cursor, MalformedError, Reading
from endturn.model.formats.reading.damage import loosely, sees, units
from endturn.model.formats.tool_format import CallSyntax, Markup

_TYPE_ATTRIBUTE = re.compile(rf'\s*\w+="{re.escape(TYPE)}"')
_TAG_NAME = re.compile(r"[^<>\n]*")
_SHORT_REREAD = 1000
_MAX_LONG_REREADS = 32


@dataclass(slots=True)
class Rereads:
    """Limits how often a reply is read again after a search, which keeps the time linear."""

    count: int = 0

    def check(self) -> None:
        if self.count > _MAX_LONG_REREADS:
            raise MalformedError

    def add(self, length: int) -> None:
        self.count += length > _SHORT_REREAD


@dataclass(slots=True)
class Tags:
    """Matches the tags of one list of members, and knows which names it can still take."""

    cursor: Cursor
    syntax: CallSyntax
    style: Markup
    closer: Callable[[], Reading[bool]]
    """Consumes the markup that ends the list, and returns whether it was there."""
    declared: Mapping[str, bool]
    """The names that the schema lists, and whether each is required."""
    given: Collection[str]
    describes: Callable[[str], bool]
    """Whether the schema says anything about a name, as it does for the keys of a map."""
    key: str = ""
    """The name of the value that is being read."""
    _is_item: bool = False
    _is_opened: bool = True

    @property
    def opener(self) -> str:
        return self.style.before_key + KEY + self.style.before_value

    @property
    def close(self) -> str:
        return self.style.after_value.replace(KEY, self.key)

    @property
    def missing(self) -> list[str]:
        return [key for key in self.declared if key not in self.given and key != self.key]

    def takes(self, key: str) -> bool:
        """Whether a tag with this name can be the next argument."""
        if key in self.given or (key == self.key and not self._is_item):
            return False
        return key in self.declared or self.key not in self.declared or self.describes(key)

    def opening(self, *, exactly: bool = False) -> Reading[dict[str, str] | None]:
        """Consume the tag that opens a value. One that is damaged must have a declared name."""
        cursor, start, opener = self.cursor, self.cursor.position, self.opener
        yield from cursor.marker(self.style.separator)
        after_separator = cursor.position
        for markup in dict.fromkeys((opener, _TYPE_ATTRIBUTE.sub("", opener))):
            slots: dict[str, str] = {}
            seen = (yield from loosely(cursor, markup, slots)) or ()
            if seen == units(markup) or (seen and not exactly and slots[KEY] in self.declared):
                self._is_opened = seen[-1] == units(markup)[-1]
                return slots
            cursor.move_to(after_separator)
        cursor.move_to(start)
        return None

    def start_value(self, key: str, *, is_item: bool) -> Reading[None]:
        """Move from a value's opening tag to its first character."""
        cursor, before = self.cursor, self.style.before_value
        self.key, self._is_item = key, is_item
        layout = before[len(before.rstrip()) :] if self._is_opened else "\n" * ("\n" in before)
        start, last = cursor.position, units(before)[-1:]
        slots: dict[str, str] = {}
        # Some formats close a value with the marker that opens it.
        is_empty = last == units(self.close)[:1] and (yield from sees(cursor, self._empty_value()))
        if last and MARKER.fullmatch(last[0]) and not is_empty:
            yield from cursor.marker(last[0])
        if self.style.before_key.strip() and not self.style.item:
            start = cursor.position
            if not ((yield from cursor.marker(self.opener, slots)) and slots[KEY] == key):
                cursor.move_to(start)
        yield from cursor.take(layout)

    def _empty_value(self) -> Reading[bool]:
        return (yield from self.cursor.marker(self.close)) and (yield from self.is_boundary())

    def next_key(self) -> Reading[str | None]:
        """Return the name in the next tag, "" if the members end here, or None. Do not move."""
        cursor, start = self.cursor, self.cursor.position
        key = None
        if slots := (yield from self.opening()):
            key = slots[KEY]
        else:
            yield from cursor.marker(self.style.separator)
            key = "" if (yield from self.closer()) else None
        cursor.move_to(start)
        return key

    def is_boundary(self) -> Reading[bool]:
        """Whether another member, or the end of the members, is next."""
        return (yield from self.next_key()) is not None

    def misspelt_close(self) -> Reading[bool]:
        """Consume a closing tag that lacks a part, or that has the argument's name for its own."""
        cursor, start = self.cursor, self.cursor.position
        if (yield from loosely(cursor, self.close)):
            return True
        cursor.move_to(start)
        if words(self.close)[0].startswith("</") and (yield from cursor.take("</")):
            name = yield from cursor.run(_TAG_NAME, 64)
            yield from cursor.take(">")
            word = "".join(re.findall(r"\w+", name)[-1:])
            if name == self.key or (len(word) > 3 and word in self.close + self.opener):
                return True
        cursor.move_to(start)
        return False
