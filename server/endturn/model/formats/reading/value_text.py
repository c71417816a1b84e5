"""Find where a value in markup ends, although it may hold tags and its own tag may be lost.

Tags inside a value are paired with each other, as in a file. The value ends at the first closing
tag that is left over, if an argument or the end of the call follows it. Without such a tag, it ends
at the first place where it could have. Text from that place on is held until this is known.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from endturn.model.formats.markers import KEY, MARKER, beginnings, words
from endturn.model.formats.reading.cursor import MalformedError, Reading, Write
from endturn.model.formats.reading.damage import at_end, ignore, loosely, repeats, sees_any, units
from endturn.model.formats.reading.tags import Rereads, Tags
from endturn.model.formats.schemas import as_json

_CDATA_OPEN, _CDATA_CLOSE = "<![CDATA[", "]]>"


class _End(NamedTuple):
    text: int
    """The offset at which the value's text ends."""
    markup: int
    """The offset after its closing tag."""


def read_text(tags: Tags, rereads: Rereads, write: Write) -> Reading[None]:
    """Write the text of a value as it arrives, and consume its closing tag."""
    if tags.style.nesting.strip():
        return _read_prefixed(tags, write)
    return _ValueText(tags, rereads, write).read()


def _read_prefixed(tags: Tags, write: Write) -> Reading[None]:
    """Read a value in a format that puts a marker before each tag, which tells it from a file's."""
    cursor, prefix = tags.cursor, tags.style.nesting
    tag = tags.close.replace(prefix, "")
    stop, opener = beginnings(prefix, tag), tags.opener.replace(KEY, tags.key)
    held: list[str] | None = [] if (yield from sees_any(cursor, [opener])) else None
    while (yield from cursor.copy_until(stop, write if held is None else held.append)):
        start, seen = cursor.position, []
        for markup in (prefix, prefix, tag, tag, prefix, prefix):
            if (yield from cursor.marker(markup)):
                seen.append(markup)
        end = cursor.position
        if prefix in seen and (yield from tags.is_boundary()):
            cursor.move_to(start)
            text = "".join(held or ())
            write(text if tag in text else text.removeprefix(opener))  # The opener was doubled.
            cursor.move_to(end)
            return
        if prefix in seen and (tag in seen or (yield from sees_any(cursor, "<"))):
            break
        cursor.move_to(start)
        (write if held is None else held.append)(cursor.advance())
    raise MalformedError


@dataclass(slots=True)
class _ValueText:
    tags: Tags
    rereads: Rereads
    write: Write
    _is_cdata: bool = False
    _open_tags: int = 0
    _open_calls: int = 0
    _held_from: int | None = None
    _fallback: _End | None = None
    """The first place at which the value could have ended."""
    _fallback_key: str | None = None
    """The argument that starts at `_fallback`, if the closing tag is missing there."""
    _strays: list[_End] = field(default_factory=list)
    """The closing tags that closed nothing."""

    def read(self) -> Reading[None]:
        cursor, tags = self.tags.cursor, self.tags
        self._is_cdata = tags.style.has_cdata and (yield from cursor.take(_CDATA_OPEN))
        stops, end = self._stops(), None
        stop = beginnings(*stops)
        while end is None:
            if (yield from cursor.copy_until(stop, self._sink())):
                end = yield from self._markup(stops)
            elif not (end := self._fallback) or cursor.cut_off:
                raise MalformedError
        self.rereads.add(cursor.position - end.markup)
        if self._strays and (yield from self._swallows_argument(end)):
            raise MalformedError
        if self._held_from is not None:
            cursor.move_to(self._held_from)
            self.write(cursor.advance(end.text - self._held_from))
        cursor.move_to(end.markup)

    def _sink(self) -> Write:
        return self.write if self._held_from is None else ignore

    def _stops(self) -> tuple[str, ...]:
        """Return the start of each of the format's tags, with any layout before it."""
        tags, style, syntax = self.tags, self.tags.style, self.tags.syntax
        close = tags.close
        lead, trail = close[: len(close) - len(close.lstrip())], close[len(close.rstrip()) :]
        before_tail = syntax.tail[: len(syntax.tail) - len(syntax.tail.lstrip())]
        firsts = [
            word for m in (style.before_key, syntax.tail, syntax.close) for word in words(m)[:1]
        ]
        firsts += [word for word in words(syntax.head)[:1] if word[0] in "<["]
        firsts += ["</" if words(close)[0].startswith("</") else words(close)[0]]
        firsts += ["".join(units(close)[1:]).strip(), _CDATA_CLOSE * self._is_cdata]
        if not style.before_key.strip():
            firsts += [style.separator + key for key in tags.missing]
        gaps = dict.fromkeys((lead + (trail or before_tail), lead, trail, ""))
        return tuple(dict.fromkeys(gap + first for gap in gaps for first in firsts if first))

    def _markup(self, stops: tuple[str, ...]) -> Reading[_End | None]:
        """Pass the next tag, or else one character. Return the value's end if it is known."""
        cursor, start = self.tags.cursor, self.tags.cursor.position
        readers = self._closing_tag, self._opening_tag, self._tail, self._head
        # The end of a piece can look like the start of a stop.
        for read in readers if (yield from cursor.sees(stops)) else ():
            if end := (yield from read(start)):
                return end
            if cursor.position > start:
                break
        length = max(cursor.position - start, 1)
        cursor.move_to(start)
        self._sink()(cursor.advance(length))
        return None

    def _closing_tag(self, start: int) -> Reading[_End | None]:
        tags, cursor = self.tags, self.tags.cursor
        close = tags.close
        ends_cdata = self._is_cdata and (yield from cursor.take(_CDATA_CLOSE))
        # A line break before the tag is the value's own, unless the format writes it there.
        lead = close[: len(close) - len(close.lstrip())]
        has_lead = yield from cursor.take(lead)
        if (yield from cursor.peek()).isspace() and not ends_cdata:
            cursor.move_to(start)
            return None
        if not (yield from cursor.marker(close)):
            if not (ends_cdata or (yield from tags.misspelt_close())):
                cursor.move_to(start)
            elif (yield from tags.is_boundary()):
                self._could_end(_End(start, cursor.position))
            else:
                cursor.move_to(start)
            return None
        is_paired = self._open_tags > 0 or (self._is_cdata and not ends_cdata)
        self._open_tags -= self._open_tags > 0
        if ends_cdata or not is_paired:
            is_paired = False
            if has_lead:
                yield from repeats(cursor, close)
        end, key = _End(start, cursor.position), (yield from tags.next_key())
        if key is None:
            if not is_paired:
                self._hold(start)
                self._strays.append(end)
        elif not is_paired and (not key or tags.takes(key)):
            return end
        elif not is_paired or (not self._open_calls and (not key or tags.takes(key))):
            if key and key == self._fallback_key:  # The earlier tag of this name was only text.
                self._fallback = None
            self._could_end(end)
        return None

    def _opening_tag(self, start: int) -> Reading[None]:
        if slots := (yield from self.tags.opening(exactly=True)):
            self._open_tags += 1
            if self.tags.takes(slots[KEY]) and not self._open_calls:
                self._could_end(_End(start, start), slots[KEY])

    def _tail(self, start: int) -> Reading[_End | None]:
        cursor, syntax = self.tags.cursor, self.tags.syntax
        if not ((yield from loosely(cursor, syntax.tail)) or (yield from self._list_end())):
            cursor.move_to(start)
            return None
        if self._open_calls:
            self._open_calls -= 1
            return None
        self._could_end(_End(start, start))
        after = cursor.position
        yield from cursor.marker(syntax.separator or "")
        is_last = yield from cursor.marker(syntax.head)
        if not is_last:
            yield from cursor.marker(syntax.close)
            is_last = yield from at_end(cursor)
        cursor.move_to(after)
        return self._fallback if is_last else None

    def _list_end(self) -> Reading[bool]:
        close = self.tags.syntax.close
        return bool(close.strip()) and (yield from self.tags.cursor.marker(close))

    def _head(self, start: int) -> Reading[None]:
        cursor = self.tags.cursor
        if (yield from cursor.marker(self.tags.syntax.head)):
            if not (yield from self.tags.is_boundary()):
                cursor.move_to(start)
                return
            self._could_end(_End(start, start))
            self._open_calls += 1

    def _could_end(self, end: _End, key: str | None = None) -> None:
        self._hold(end.text)
        if self._fallback is None:
            cursor, position = self.tags.cursor, self.tags.cursor.position
            cursor.move_to(end.text)
            is_closed = self._strays and not cursor.since(self._strays[-1].markup).strip()
            cursor.move_to(position)
            self._fallback, self._fallback_key = self._strays[-1] if is_closed else end, key

    def _hold(self, position: int) -> None:
        self.rereads.check()
        if self._held_from is None:
            self._held_from = position

    def _swallows_argument(self, end: _End) -> Reading[bool]:
        """Whether the text after a stray closing tag is an argument that lost its opening tag."""
        tags, cursor = self.tags, self.tags.cursor
        strays = [stray.markup for stray in self._strays if stray.markup <= end.text]
        if not strays:
            return False
        if end.text == end.markup:  # The stray was the value's own tag, before broken markup.
            return True
        cursor.move_to(end.text)
        text = cursor.since(strays[0]).strip()
        cursor.move_to(end.markup)
        missing, first = set(tags.missing), words(tags.close)[0]
        while slots := (yield from tags.opening()):
            missing.discard(slots[KEY])
            while (yield from cursor.copy_until(beginnings(first), ignore)):
                if (yield from cursor.marker(tags.close)) and (yield from tags.is_boundary()):
                    break
                cursor.advance()
        self.rereads.add(cursor.position - end.markup)
        line = text.partition("\n")[0][: len(tags.opener) + 64]
        named = {*re.findall(r"""([\w.-]+)["'\s]*(?:[<>]|\w+=)""", line)}
        has_marker = any(line.startswith(u) for u in units(tags.opener) if MARKER.fullmatch(u))
        is_value = has_marker or as_json(text) is not None
        return any(is_value or key in named or tags.declared[key] for key in missing)
