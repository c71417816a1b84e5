"""Markup as a row of atoms, so that texts are compared and matched without cutting a marker."""

import functools
import re
from collections.abc import Iterable

NAME, ID, INDEX, KEY, TYPE = SLOTS = "{name}", "{id}", "{index}", "{key}", "{type}"
"""What stands in a marker for the parts that vary."""

SLOT = re.compile("|".join(map(re.escape, SLOTS)))
MARKER = re.compile(r"""<[^\s<>={"']+>|\[[/|]?[A-Z][A-Z_ ]+\]|\[\|\w+\|\]|◁/?\w+▷""")
_ATOM = rf"""{SLOT.pattern}|{MARKER.pattern}|</?[^\s<>={{"']*|[^\W\d]+|\d+|."""


@functools.lru_cache(maxsize=1024)
def words(marker: str) -> tuple[str, ...]:
    """What a reply must have of a marker. Models vary the whitespace in between."""
    return tuple(atom for atom in re.findall(_ATOM, marker) if atom.strip())


def pieces(text: str) -> list[str]:
    """The text, cut before each marker."""
    return [piece for piece in re.split(f"(?={MARKER.pattern})", text) if piece]


@functools.lru_cache(maxsize=1024)
def beginnings(*texts: str) -> re.Pattern[str]:
    """Finds any of the texts, or the start of one where the input ends."""
    options = []
    for text in filter(None, texts):
        rest = "".join(rf"(?:{re.escape(character)}|\Z)" for character in text[1:])
        options.append(re.escape(text[0]) + rest)
    return re.compile("|".join(options) or r"(?!)")


class Lexer:
    """Knows a checkpoint's added tokens for markers, beside whatever looks like one."""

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
        """Atoms, but a word between two markers makes one tag with them."""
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
    """The atoms that both begin with. Two numbers that differ count the calls."""
    found = []
    for one, other in zip(first, second, strict=False):
        if one != other and not all(atom.isdecimal() or atom == INDEX for atom in (one, other)):
            break
        found.append(one if one == other else INDEX)
    return found
