"""Read a JSON or Python literal, and write it as JSON while it arrives.

Valid JSON comes out as it was written, so no number loses digits.
"""

import re
import sys
from dataclasses import dataclass

from endturn.model.formats.markers import beginnings
from endturn.model.formats.reading.cursor import Cursor, MalformedError, Reading, Write
from endturn.model.formats.schemas import PYTHON_WORDS, quoted

MAX_DEPTH = 100
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^{}\[\],:"'<\n]*""")
_SCALAR = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_NOT_PLAIN = re.compile(r"""["'\\\x00-\x1f]""")
_HEX = re.compile(r"[0-9a-fA-F]*")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


@dataclass(frozen=True, slots=True)
class LiteralReader:
    cursor: Cursor
    write: Write
    quote: str = ""
    """A marker that delimits strings, whose content is not escaped."""
    is_python: bool = False

    def value(self, depth: int = 0) -> Reading[None]:
        if (yield from self._string()):
            return
        if (yield from self.cursor.peek()) in _CLOSERS and depth < MAX_DEPTH:
            yield from self._container(depth)
            return
        word = yield from self.cursor.run(_WORD)
        word = PYTHON_WORDS.get(word, word)
        if not _SCALAR.fullmatch(word):
            raise MalformedError
        self.write(word)

    def key(self) -> Reading[None]:
        if not (yield from self._string()):
            if not (key := (yield from self.cursor.run(_BARE_KEY)).strip()):
                raise MalformedError
            self.write(quoted(key))

    def _container(self, depth: int) -> Reading[None]:
        cursor, write = self.cursor, self.write
        close = _CLOSERS[cursor.advance()]
        write("{" if close == "}" else "[")
        gap = yield from cursor.spaces()
        while not (yield from cursor.take(close)):
            write(gap)
            if close == "}":
                yield from self.key()
                write((yield from cursor.spaces()))
                if not (yield from cursor.take(":")):
                    raise MalformedError
                write(":" + (yield from cursor.spaces()))
            yield from self.value(depth + 1)
            gap = yield from cursor.spaces()
            if (yield from cursor.take(",")):
                gap += "," + (yield from cursor.spaces())
            elif (yield from cursor.peek()) != close:
                raise MalformedError
        write(gap.replace(",", "") + ("}" if close == "}" else "]"))

    def _string(self) -> Reading[bool]:
        cursor = self.cursor
        if self.quote and (yield from cursor.take(self.quote)):
            read = self._marked_string()
        elif (quote := (yield from cursor.peek())) in ('"', "'"):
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
        cursor, stop = self.cursor, beginnings(self.quote)
        while (yield from cursor.copy_until(stop, lambda text: self.write(escaped(text)))):
            if (yield from self._closes(self.quote)):
                return
            self.write(escaped(cursor.advance()))
        raise MalformedError

    def _quoted_string(self, quote: str) -> Reading[None]:
        cursor = self.cursor
        while (yield from cursor.copy_until(_NOT_PLAIN, self.write)):
            if (yield from self._closes(quote) if self.is_python else cursor.take(quote)):
                return
            character = cursor.advance()
            self.write((yield from self._escape()) if character == "\\" else escaped(character))
        raise MalformedError

    def _closes(self, quote: str) -> Reading[bool]:
        """Consume a quote if a value can end there. Some templates do not escape inner quotes."""
        start = self.cursor.position
        if not (yield from self.cursor.take(quote)):
            return False
        yield from self.cursor.spaces()
        closes = (yield from self.cursor.peek()) in ",:)]}"
        self.cursor.move_to(start + len(quote) * closes)
        return closes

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
