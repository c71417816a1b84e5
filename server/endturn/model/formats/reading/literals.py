"""Read a JSON or Python literal, and write it as JSON while it arrives.

Valid JSON comes out as it was written, so no number loses digits.
"""

import functools
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from endturn.model.formats.markers import beginnings, words
from endturn.model.formats.reading.cursor import Cursor, MalformedError, Reading, Write
from endturn.model.formats.reading.damage import at_end, ignore, sees, sees_any
from endturn.model.formats.schemas import PYTHON_WORDS, quoted
from endturn.model.formats.tool_format import Ending

MAX_DEPTH = 100
WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^{}\[\],:"'<\n]*""")
_SCALAR = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_QUOTES = ('"', "'")
_HEX = re.compile(r"[0-9a-fA-F]*")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_BRACKETS = re.compile(r"[\s}\])]*")
_MAX_BRACKETS = 32
_MAX_KEY = 256


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


@functools.lru_cache(maxsize=256)
def _stops(
    quote: str, endings: tuple[Ending, ...], is_nested: bool, expects_key: bool = False
) -> re.Pattern[str]:
    """Return a regex for the places in a string at which copying must stop for a closer look."""
    if quote[0] in _QUOTES:
        stops = [rf'["{quote[0]}\x00-\x1f]|\\(?![nt])', *[r', ?(?:"|\Z)'] * expects_key]
    else:
        stops = [beginnings(quote).pattern, r",(?![ \n])", *[r"[}\]]"] * is_nested]
    if endings:
        firsts = [words(ending.marker)[0] for ending in endings if ending.marker]
        follows = "".join(f"|{re.escape(first[0])}" for first in firsts)
        brackets = re.escape("".join({*"}]" * is_nested, *(e.brackets[0] for e in endings)}))
        stops.append(rf"[{brackets}](?=[\s}}\])]{{0,{_MAX_BRACKETS}}}(?:\Z{follows}))")
        stops.append(beginnings(*(first for first in firsts if len(first) > 2)).pattern)
    return re.compile("|".join(stops))


@dataclass(slots=True)
class LiteralReader:
    """Reads literals. With `endings`, it also repairs a lost quote or last brace of a call."""

    cursor: Cursor
    write: Write
    quote: str = ""
    """A marker that delimits strings, whose content is not escaped."""
    is_python: bool = False
    endings: tuple[Ending, ...] = ()
    """The ways in which the call can end after its last value."""
    missing: set[str] = field(default_factory=set)
    """The tool's arguments that have not been given yet."""
    _open: str = ""
    """The brackets that would close the containers inside the arguments, innermost first."""
    _is_text_until: int = 0
    """The offset up to which the current string is known to go on."""

    def arguments(self) -> Reading[str]:
        """Read the object that holds a call's arguments, and return its last fragment unwritten."""
        return self._container(is_arguments=True)

    def value(self) -> Reading[None]:
        cursor = self.cursor
        if (yield from self._string()):
            return
        if (yield from cursor.peek()) in _CLOSERS and len(self._open) < MAX_DEPTH:
            self.write((yield from self._container()))
            return
        start, word = cursor.position, (yield from cursor.run(WORD))
        word = PYTHON_WORDS.get(word, word)
        if _SCALAR.fullmatch(word) and (not self.quote or (yield from self._at_delimiter())):
            self.write(word)
            return
        cursor.move_to(start)
        if not self.quote or (yield from self._at_delimiter()):
            raise MalformedError
        self.write('"')  # The string has lost its opening marker.
        yield from self._marked_string()
        self.write('"')

    def key(self) -> Reading[None]:
        parts: list[str] = []
        if not (yield from LiteralReader(self.cursor, parts.append, self.quote)._string()):
            if not (key := (yield from self.cursor.run(_BARE_KEY)).strip()):
                raise MalformedError
            parts.append(quoted(key))
        key = "".join(parts)
        if not self._open:
            self.missing.discard(key[1:-1])
        self.write(key)

    def _container(self, *, is_arguments: bool = False) -> Reading[str]:
        cursor, write, outer = self.cursor, self.write, self._open
        close = _CLOSERS[cursor.advance()]
        self._open = "" if is_arguments else close + outer
        write("{" if close == "}" else "[")
        gap = yield from cursor.spaces()
        while not (yield from cursor.take(close)):
            if is_arguments and (yield from self._at_closing_marker()):
                break
            write(gap)
            if close == "}":
                yield from self.key()
                write((yield from cursor.spaces()))
                if not (yield from cursor.take(":")):
                    raise MalformedError
                write(":" + (yield from cursor.spaces()))
            yield from self.value()
            gap = yield from cursor.spaces()
            if (yield from cursor.take(",")):
                gap += "," + (yield from cursor.spaces())
                if (yield from cursor.peek()) == "":
                    raise MalformedError
            elif (yield from cursor.peek()) != close and not (
                is_arguments and (yield from self._at_closing_marker())
            ):
                raise MalformedError
        self._open = outer
        return gap.replace(",", "") + ("}" if close == "}" else "]")

    def _at_closing_marker(self) -> Reading[bool]:
        """Whether the call's closing markup is next, perhaps without its braces."""
        cursor = self.cursor
        for brackets, marker in self.endings:
            closing = brackets.lstrip("}") + marker
            if not closing.startswith(",") and (
                yield from (sees(cursor, cursor.marker(closing)) if closing else at_end(cursor))
            ):
                return True
        return False

    def _at_delimiter(self, delimiters: Collection[str] = ",:)]}") -> Reading[bool]:
        """Whether a value or a key can end here."""
        if (yield from sees_any(self.cursor, delimiters)):
            return True
        return (yield from at_end(self.cursor)) or (yield from self._at_closing_marker())

    def _string(self) -> Reading[bool]:
        cursor = self.cursor
        if self.quote and (yield from cursor.take(self.quote)):
            if not (yield from sees(cursor, self._closing_marker())):
                yield from cursor.take(self.quote)
            read = self._marked_string()
        elif (quote := (yield from cursor.peek())) in _QUOTES:
            if self.is_python and (yield from cursor.take(quote * 3)):
                quote *= 3
            else:
                cursor.advance()
            read = self._quoted_string(quote)
        else:
            return False
        self.write('"')
        yield from read
        self.write('"')
        return True

    def _marked_string(self) -> Reading[None]:
        cursor, write = self.cursor, self.write
        stop = _stops(self.quote, self.endings, bool(self._open))
        while (yield from cursor.copy_until(stop, lambda text: write(escaped(text)))):
            if (yield from self._closing_marker()):
                return
            if cursor.position >= self._is_text_until and (yield from self._ends_unmarked()):
                return
            write(escaped(cursor.advance()))
        raise MalformedError

    def _closing_marker(self) -> Reading[bool]:
        """Consume a quote marker, or two, if a value can end there."""
        start = self.cursor.position
        for _ in range(2):
            if (yield from self.cursor.take(self.quote)) and (yield from self._at_delimiter()):
                return True
        self.cursor.move_to(start)
        return False

    def _ends_unmarked(self) -> Reading[bool]:
        """Whether a string that has lost its closing marker ends here."""
        cursor, start = self.cursor, self.cursor.position
        if (first := (yield from cursor.peek())) == ",":
            cursor.advance()
            is_prose = (yield from cursor.peek()) in (" ", "\n")
            key = yield from cursor.run(WORD, _MAX_KEY)
            is_member = yield from cursor.take(":" if key else self.quote)
            cursor.move_to(start)
            if is_prose or not (is_member or self._open):
                return False
            fits = key in self.missing and not self._open
        elif (found := (yield from self._call_ends())) is not None:
            fits = found
        elif self._open and first in "}]":
            fits = False
        else:
            return False
        return (yield from self._is_unclosed(self.quote, fits=fits))

    def _quoted_string(self, quote: str) -> Reading[None]:
        cursor, expects_key = self.cursor, bool(self.missing) and not self._open
        stop = _stops(quote, self.endings, bool(self._open), expects_key)
        while (yield from cursor.copy_until(stop, self.write)):
            start = cursor.position
            if expects_key and (yield from cursor.take(",")):
                is_unclosed = yield from self._missing_key()
                cursor.move_to(start)
                if is_unclosed:
                    return
                self.write(cursor.advance())
                continue
            if (yield from cursor.take(quote)):
                if not self.endings or (yield from self._at_delimiter(",)]}")):
                    return
                cursor.move_to(start)
                yield from self._past_inner_quotes(quote)
                return
            if start >= self._is_text_until and (yield from cursor.peek()) != "\\":
                fits = yield from self._call_ends()
                if fits is not None and (yield from self._is_unclosed(quote, fits=fits)):
                    return
            character = cursor.advance()
            self.write((yield from self._escape()) if character == "\\" else escaped(character))
        raise MalformedError

    def _missing_key(self) -> Reading[bool]:
        """Consume the quoted name of an argument that is still to come, with its colon."""
        cursor = self.cursor
        yield from cursor.take(" ")
        if not (yield from cursor.take('"')):
            return False
        return (yield from cursor.run(WORD, _MAX_KEY)) in self.missing and (
            yield from cursor.take('":')
        )

    def _call_ends(self) -> Reading[bool | None]:
        """Return None unless the call's closing markup is next, and else whether it is complete."""
        cursor, start = self.cursor, self.cursor.position
        if not (self.endings and (yield from cursor.peek()).strip()):
            return None
        written = "".join((yield from cursor.run(_BRACKETS, _MAX_BRACKETS)).split())
        found = None
        for brackets, marker in self.endings:
            if (yield from (sees(cursor, cursor.marker(marker)) if marker else at_end(cursor))):
                expected = self._open + brackets
                # Brackets before the expected ones belong to the string.
                if written == expected or not written.endswith(expected):
                    found = found or written == expected
        cursor.move_to(start)
        return found

    def _is_unclosed(self, quote: str, *, fits: bool) -> Reading[bool]:
        """Whether a string has lost its closing quote, judging by the next quote in the reply.

        If it has, and what follows this place does not fit as the rest of the call, the call is
        malformed. Either way, none of the markup has been written as part of the string.
        """
        cursor, start = self.cursor, self.cursor.position
        stop = beginnings(quote) if quote == self.quote else beginnings(quote, "\\")
        while has_quote := (yield from cursor.copy_until(stop, ignore)):
            before = cursor.since(cursor.position - 1)
            if (yield from cursor.take(quote)):
                break
            if cursor.advance() == "\\" and (yield from cursor.peek()):
                cursor.advance()
        # A quote that opens a key or a value shows that the model had left the string.
        is_lost = not has_quote or (before in "{[,:=" and not (yield from self._at_delimiter()))
        self._is_text_until = start if is_lost else cursor.position
        cursor.move_to(start)
        if is_lost and (not fits or (cursor.cut_off and not has_quote)):
            raise MalformedError
        return is_lost

    def _past_inner_quotes(self, quote: str) -> Reading[None]:
        """Read the rest of a string from an unescaped quote at which no value could end.

        Nothing is written until the end shows that no comma or closing quote was lost instead.
        """
        cursor, start = self.cursor, self.cursor.position
        before, stop = cursor.since(start - 1), _stops(quote, self.endings, bool(self._open))
        if self._open.startswith("]") and not self.is_python:
            raise MalformedError
        parts: list[str] = []
        count = 0
        while True:
            if not (yield from cursor.copy_until(stop, parts.append)):
                raise MalformedError
            at = cursor.position
            if (yield from cursor.take(quote)):
                if (yield from sees(cursor, self._next_member())):
                    break
                if (yield from sees_any(cursor, ":")):
                    raise MalformedError
                count += 1
                parts.append(escaped(quote))
            elif (yield from self._call_ends()) is not None:
                raise MalformedError
            else:
                character = cursor.advance()
                parts.append(
                    (yield from self._escape()) if character == "\\" else escaped(character)
                )
        if count % 2 and (before in ("=", quote[0]) or at == start + len(quote)):
            raise MalformedError
        end = cursor.position
        cursor.move_to(at)
        self.write("".join(parts))
        cursor.move_to(end)

    def _next_member(self) -> Reading[bool]:
        """Consume the start of what follows a value: another member, or the container's end."""
        cursor = self.cursor
        has_comma = yield from cursor.marker(",")
        if self._open:
            if (yield from cursor.marker(self._open[0])) or (has_comma and self._open[0] != "}"):
                return True
        elif (yield from cursor.marker(self.endings[0].brackets[0])):
            return (yield from self._at_delimiter(",}]\n"))
        yield from cursor.spaces()
        yield from cursor.take('"')
        yield from cursor.take("'")
        key = yield from cursor.run(WORD, _MAX_KEY)
        return bool(has_comma and key) and (yield from sees_any(cursor, ('":', "':", "=")))

    def _escape(self) -> Reading[str]:
        cursor = self.cursor
        start, letter = cursor.position, (yield from cursor.peek())
        cursor.advance()
        if letter in '"\\/bfnrt':
            return f"\\{letter}"
        if letter == "'":
            return letter
        if size := _HEX_DIGITS.get(letter):
            digits = yield from cursor.run(_HEX, size)
            if len(digits) == size and (code := int(digits, 16)) <= sys.maxunicode:
                return f"\\u{digits[-4:]:0>4}" if code <= 0xFFFF else chr(code)
        cursor.move_to(start)
        return "\\\\"  # As in Python, an unknown escape keeps its backslash.
