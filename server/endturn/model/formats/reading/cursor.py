"""A position in a text that is still arriving.

Readers are generators that yield when they need more text. They cannot see the boundaries between
pieces, so a reply reads the same however it is split.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from endturn.model.formats.markers import INDEX, KEY, SLOTS, words

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Write = Callable[[str], object]

_SPACES = re.compile(r"[ \t\r\n]*")
_WORD = re.compile(r"""[^\s<>{}\[\]()"',]*""")
_SLOT_TEXT = {KEY: re.compile(r'[^<>"\n]*'), INDEX: re.compile(r"[\w-]*")}
_MAX_SLOT_LENGTH = 256


class MalformedError(Exception):
    """The text began like a call or a value, but is not a valid one."""


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self.cut_off = False
        self._text = ""
        self._at = 0
        self._spent: list[str] = []
        self._spent_length = 0
        self._copying: tuple[re.Pattern[str], Write] | None = None

    def push(self, piece: str) -> bool:
        """Add text, and return whether the reader must be resumed to look at it."""
        if self._at:
            self._spent.append(self._text[: self._at])
            self._spent_length += self._at
            self._text, self._at = self._text[self._at :], 0
        if self._copying and not self._copying[0].search(piece):  # This is the usual case.
            self._spent.append(piece)
            self._spent_length += len(piece)
            self._copying[1](piece)
            return False
        self._text += piece
        return True

    @property
    def position(self) -> int:
        return self._spent_length + self._at

    @property
    def is_over(self) -> bool:
        return self.ended and self._at == len(self._text)

    def move_to(self, position: int) -> None:
        restored = [self._text]
        while position < self._spent_length:
            restored.append(self._spent.pop())
            self._spent_length -= len(restored[-1])
        self._text, self._at = "".join(reversed(restored)), position - self._spent_length

    def since(self, position: int) -> str:
        length = self.position - position
        self.move_to(position)
        return self.advance(length)

    def advance(self, length: int = 1) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        return text

    def peek(self, length: int = 1) -> Reading[str]:
        while len(self._text) - self._at < length and not self.ended:
            yield
        return self._text[self._at : self._at + length]

    def take(self, text: str) -> Reading[bool]:
        while not self._text.startswith(text, self._at):
            if self.ended or not text.startswith(self._text[self._at : self._at + len(text)]):
                return False
            yield
        self._at += len(text)
        return True

    def run(self, characters: re.Pattern[str], limit: int = 1 << 30) -> Reading[str]:
        """Consume and return the longest run of a character class."""
        parts = []
        while True:
            found = characters.match(self._text, self._at, self._at + limit)
            parts.append(self.advance(len(found[0]) if found else 0))
            limit -= len(parts[-1])
            if self._at < len(self._text) or self.ended or not limit:
                return "".join(parts)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def copy_until(self, stop: re.Pattern[str], write: Write) -> Reading[bool]:
        """Write text as it arrives, up to `stop`. Return False if the reply ends first."""
        while True:
            found = stop.search(self._text, self._at)
            write(self.advance((found.start() if found else len(self._text)) - self._at))
            if found or self.ended:
                return found is not None
            self._copying = stop, write
            yield
            self._copying = None

    def marker(
        self,
        marker: str,
        slots: dict[str, str] | None = None,
        *,
        names: Collection[str] = (),
        may_end: bool = False,
    ) -> Reading[bool]:
        """Consume a marker and fill its slots. If it is not here, return False and do not move.

        `may_end` lets the reply stop inside the marker, since an end token never arrives as text.
        """
        start, expected = self.position, words(marker)
        for i, word in enumerate(expected):
            yield from self.spaces()
            if may_end and self.is_over and not self.cut_off:
                break
            if word in SLOTS:
                value = yield from self._slot(word, "".join(expected[i + 1 : i + 2])[:1], names)
                if slots is not None:
                    slots[word] = value
            if not (value if word in SLOTS else (yield from self.take(word))):
                self.move_to(start)
                return False
        return True

    def _slot(self, slot: str, following: str, names: Collection[str]) -> Reading[str]:
        start = self.position
        value = yield from self.run(_SLOT_TEXT.get(slot, _WORD), _MAX_SLOT_LENGTH)
        if following and following in value and value not in names:
            value = value[: value.index(following) if slot == KEY else value.rindex(following)]
            self.move_to(start + len(value))
        return "" if slot == KEY and value.startswith("/") else value.strip()
