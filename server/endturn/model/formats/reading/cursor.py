"""A position in a text that is still arriving.

Readers are generators that yield when they need more text. They cannot see the boundaries between
pieces, so a reply reads the same however its ordinary text is split. Only a marker that the model
has a token for must arrive in one piece, since otherwise the model spelt it to quote it.
"""

import bisect
import re
import sys
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from endturn.model.formats.markers import INDEX, KEY, SLOTS, MarkerTokens, beginnings, words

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
    def __init__(self, tokens: MarkerTokens | None = None) -> None:
        self.ended = False
        self.cut_off = False
        self.constrained_from = sys.maxsize
        """The offset from which a grammar guides the text. To it, a spelt marker is a marker."""
        self._pattern = tokens.pattern if tokens else None
        self._hidden = tokens.hidden if tokens else None
        self._tokens: dict[int, str] = {}
        """The marker tokens that have arrived, by their offsets."""
        self._token_offsets: list[int] = []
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
        if self._pattern and self._pattern.search(piece):
            for found in self._pattern.finditer(piece):
                self._token_offsets.append(self.length + found.start())
                self._tokens[self._token_offsets[-1]] = found[0]
        elif self._copying and not self._copying[0].search(piece):  # This is the usual case.
            self._spent.append(piece)
            self._spent_length += len(piece)
            self._copying[1](piece)
            return False
        self._text += piece
        return True

    def wake_for_next_piece(self) -> None:
        """Have `push` resume the reader even for a piece that it could have copied by itself."""
        self._copying = None

    @property
    def length(self) -> int:
        """The length of all the text that has arrived."""
        return self._spent_length + len(self._text)

    @property
    def constrained(self) -> bool:
        return self.position >= self.constrained_from

    @property
    def token(self) -> str:
        """The marker token that starts at the position, or ""."""
        return self._tokens.get(self._spent_length + self._at, "")

    def has_token(self, marker: str) -> bool:
        """Whether the model has a token for any part of a marker."""
        return bool(self._pattern and self._pattern.search(marker))

    def is_spelt(self, text: str, offset: int) -> bool:
        """Whether the reply's text at this offset has a marker that is only a quotation."""
        if not (self._pattern and self._pattern.search(text)):
            return False
        return any(
            offset + found.start() not in self._tokens
            and offset + found.end() <= self.constrained_from
            for found in self._pattern.finditer(text)
        )

    def visible(self, text: str) -> str:
        """Return the text that was just consumed, without its hidden tokens."""
        if not self._hidden:
            return text
        offset = self.position - len(text)
        return self._hidden.sub(lambda m: "" if offset + m.start() in self._tokens else m[0], text)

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
        """Return the text from an earlier position up to this one."""
        return self._slice(position, self._at)

    def find(self, marker: str, position: int) -> int | None:
        """Return the offset of a marker in the text that has arrived after a position."""
        text, at = self._slice(position, len(self._text)), -1
        while (at := text.find(marker, at + 1)) >= 0:
            if not self.is_spelt(marker, position + at):
                return position + at
        return None

    def _slice(self, position: int, end: int) -> str:
        """Return the text from a position in the reply to an index of the unspent text."""
        missing = self._spent_length - position
        parts, earlier = [self._text[max(-missing, 0) : end]], reversed(self._spent)
        while missing > 0:
            parts.append(next(earlier)[-missing:])
            missing -= len(parts[-1])
        return "".join(reversed(parts))

    def advance(self, length: int = 1) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        return text

    def peek(self, length: int = 1) -> Reading[str]:
        while len(self._text) - self._at < length and not self.ended:
            yield
        return self._text[self._at : self._at + length]

    def take(self, text: str) -> Reading[bool]:
        """Consume exactly this text, unless it is a quotation."""
        while not self._text.startswith(text, self._at):
            if self.ended or not text.startswith(self._text[self._at : self._at + len(text)]):
                return False
            yield
        if len(text) > 1 and self.is_spelt(text, self._spent_length + self._at):
            return False
        self._at += len(text)
        return True

    def sees(self, texts: tuple[str, ...]) -> Reading[str]:
        """Return the first of the texts that is here, or "", and do not move."""
        pattern = beginnings(*texts)
        while self._at == len(self._text) or pattern.match(self._text, self._at):
            found = next((text for text in texts if self._text.startswith(text, self._at)), "")
            if found or self.ended:
                return found
            yield
        return ""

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

    def scan(self, stops: tuple[str, ...], write: Write) -> Reading[bool]:
        """Write text up to a whole stop or a marker token. Return False if the reply ends first."""
        pattern, offsets = beginnings(*stops), self._token_offsets
        while True:
            index = bisect.bisect_left(offsets, self.position)
            has_token = index < len(offsets)
            end = offsets[index] - self._spent_length if has_token else len(self._text)
            found = pattern.search(self._text, self._at, end)
            write(self.advance((found.start() if found else end) - self._at))
            if found:
                if (yield from self.sees(stops)):
                    return True
                write(self.advance())
            elif has_token or self.ended:
                return has_token
            else:
                self._copying = pattern, write
                yield
                self._copying = None

    def any_of(self, markers: tuple[str, ...]) -> Reading[bool]:
        """Consume the first of the markers that is here."""
        for marker in markers:
            if (yield from self.marker(marker)):
                return True
        return False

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
        # A token may span several words.
        if len(expected) > 1 and self._pattern and self.is_spelt(self.since(start), start):
            self.move_to(start)
            return False
        return True

    def _slot(self, slot: str, following: str, names: Collection[str]) -> Reading[str]:
        start = self.position
        value = yield from self.run(_SLOT_TEXT.get(slot, _WORD), _MAX_SLOT_LENGTH)
        # Only punctuation can end a slot within a word. A word that follows has a space before it.
        if following and not following.isalnum() and following in value and value not in names:
            value = value[: value.index(following) if slot == KEY else value.rindex(following)]
            self.move_to(start + len(value))
        return "" if slot == KEY and value.startswith("/") else value.strip()
