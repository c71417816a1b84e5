"""Split markup into atoms (markers, words, characters), so that no match cuts a marker in two."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

NAME, ID, INDEX, KEY, TYPE = SLOTS = "{name}", "{id}", "{index}", "{key}", "{type}"
"""The slots, which stand for the variable parts of a marker."""

SLOT = re.compile("|".join(map(re.escape, SLOTS)))
MARKER = re.compile(r"""<[^\s<>={"']+>|\[[/|]?[A-Z][A-Z_ ]+\]|\[\|\w+\|\]|◁/?\w+▷""")
_ATOM = rf"""{SLOT.pattern}|{MARKER.pattern}|</?[^\s<>={{"']*|[^\W\d]+|\d+|."""


class MarkerTokens(NamedTuple):
    """The markers that a model has tokens for. Spelt in ordinary tokens, they are quotations."""

    pattern: re.Pattern[str]
    hidden: re.Pattern[str] | None = None
    """Those that are left out of the answer and the reasoning, unless they are quotations."""


@functools.lru_cache(maxsize=1024)
def words(marker: str) -> tuple[str, ...]:
    """Return the atoms of a marker without its whitespace, which models vary."""
    return tuple(atom for atom in re.findall(_ATOM, marker) if atom.strip())


def pieces(text: str) -> list[str]:
    """Split the text before each marker."""
    return [piece for piece in re.split(f"(?={MARKER.pattern})", text) if piece]


@functools.lru_cache(maxsize=1024)
def beginnings(*texts: str) -> re.Pattern[str]:
    """Return a regex for any of the texts, or for the start of one at the end of the input."""
    options = []
    for text in filter(None, texts):
        rest = "".join(rf"(?:{re.escape(character)}|\Z)" for character in text[1:])
        options.append(re.escape(text[0]) + rest)
    return re.compile("|".join(options) or r"(?!)")


class Lexer:
    """Splits text into atoms. Added tokens count as markers, as does text that looks like one."""

    def __init__(self, added_tokens: Iterable[str]) -> None:
        # Some vocabularies add runs of spaces, numbers or plain words.
        self._added = {t for t in added_tokens if len(t.strip()) > 2 and not t.strip().isalnum()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._atom = re.compile("|".join([*map(re.escape, longest_first), _ATOM]), re.DOTALL)

    def atoms(self, text: str) -> list[str]:
        return self._atom.findall(text)

    def is_marker(self, atom: str) -> bool:
        return atom in self._added or bool(MARKER.fullmatch(atom))

    def has_marker(self, text: str) -> bool:
        return any(map(self.is_marker, self.atoms(text)))

    def units(self, text: str) -> list[str]:
        """Return the atoms, with a word between two markers joined to them as one tag."""
        atoms, found = self.atoms(text), []
        while atoms:
            is_tag = len(atoms) > 2 and atoms[1].isidentifier()
            size = 3 if is_tag and self.is_marker(atoms[0]) and self.is_marker(atoms[2]) else 1
            found.append("".join(atoms[:size]))
            del atoms[:size]
        return found

    def common_prefix(self, first: str, second: str) -> str:
        return "".join(shared(self.atoms(first), self.atoms(second)))

    def common_suffix(self, first: str, second: str) -> str:
        return "".join(shared(self.atoms(first)[::-1], self.atoms(second)[::-1])[::-1])


def shared(first: list[str], second: list[str]) -> list[str]:
    """Return the common prefix of two lists of atoms. Numbers that differ become `INDEX`."""
    found = []
    for one, other in zip(first, second, strict=False):
        if one != other and not all(atom.isdecimal() or atom == INDEX for atom in (one, other)):
            break
        found.append(one if one == other else INDEX)
    return found
