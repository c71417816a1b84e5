"""Read and write grammars as xgrammar prints them, where a rule is a choice of flat sequences."""

import itertools
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

STRING = r'"(?:\\.|[^"\\])*"'
REPEAT = re.compile(r"([\w.-]+)\{(\d+), (-?\d+)\}")
_CLASS = r"\[(?:\\.|[^\]\\])*\]"
_RULE = re.compile(rf"^([\w.-]+)((?:\[(?:{STRING}|[^\]])*\])?) ::= (.*(?:\n[ )].*)*)", re.MULTILINE)
_PIECE = re.compile(rf"{STRING}|{_CLASS}\*?|[\w.-]+(?:\{{[^}}]*\}}|\([^)]*\))?|\||\(=.*")
_CHARACTER = re.compile(r"\\(?:x..|u.{4}|U.{8}|.)|.", re.DOTALL)
_RANGE = re.compile(rf"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)
_CONTROLS = dict(zip("0abefnrtv", "\0\a\b\x1b\f\n\r\t\v", strict=True))

Choices = list[list[str]]
"""A rule's alternatives, each a list of literals, character classes, rule names and repeats."""
Ranges = list[tuple[int, int]]
"""Inclusive ranges of code points."""


@dataclass(slots=True)
class Rule:
    body: Choices | str
    """The alternatives, or the text of a macro such as `TagDispatch(...)`."""
    attributes: str = ""
    lookahead: str = ""


def parse(ebnf: str) -> dict[str, Rule]:
    rules = {}
    for name, attributes, body in _RULE.findall(ebnf):
        if not body.startswith("("):
            rules[name] = Rule(body, attributes)
            continue
        pieces = _PIECE.findall(body)
        lookahead = pieces.pop() if pieces[-1].startswith("(=") else ""
        groups = itertools.groupby(pieces, "|".__eq__)
        rules[name] = Rule([list(g) for is_bar, g in groups if not is_bar], attributes, lookahead)
    return rules


def unparse(rules: dict[str, Rule]) -> str:
    lines = []
    for name, rule in rules.items():
        body = rule.body
        if not isinstance(body, str):
            body = " | ".join(" ".join(sequence) or '""' for sequence in body)
        lines.append(f"{name}{rule.attributes} ::= {body} {rule.lookahead}\n")
    return "".join(lines)


def literal(text: str) -> str:
    return f'"{"".join(_escape(ord(character)) for character in text)}"'


def text_of(literal: str) -> str:
    return "".join(map(_unescape, _CHARACTER.findall(literal[1:-1])))


def one_of(characters: Iterable[str], *, negated: bool = False) -> str:
    return f"[{'^' * negated}{''.join(_escape(ord(c)) for c in sorted(characters))}]"


def matches(character_class: str, character: str) -> bool:
    return any(low <= ord(character) <= high for low, high in ranges_of(character_class))


def without(character_class: str, characters: Iterable[str]) -> str | None:
    """Remove characters from a class. Return None if that leaves it empty."""
    ranges = subtract(ranges_of(character_class), [(ord(c), ord(c)) for c in characters])
    return class_of(ranges) if ranges else None


def class_of(ranges: Ranges) -> str:
    gaps = subtract([(0, sys.maxunicode)], ranges)
    negated = gaps != [] and gaps[-1][1] < sys.maxunicode  # A negated class is quicker.
    shown = gaps if negated else subtract([(0, sys.maxunicode)], gaps)
    return f"[{'^' * negated}{''.join(f'{_escape(a)}-{_escape(b)}' for a, b in shown)}]"


def ranges_of(character_class: str) -> Ranges:
    inside = character_class[1:-1]
    pairs = _RANGE.findall(inside.removeprefix("^"))
    ranges = sorted((ord(_unescape(low)), ord(_unescape(high or low))) for low, high in pairs)
    return subtract([(0, sys.maxunicode)], ranges) if inside.startswith("^") else ranges


def subtract(ranges: Ranges, holes: Ranges) -> Ranges:
    for start, end in holes:
        sides = (((a, min(b, start - 1)), (max(a, end + 1), b)) for a, b in ranges)
        ranges = [(a, b) for a, b in itertools.chain(*sides) if a <= b]
    return ranges


def _escape(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


def _unescape(written: str) -> str:
    if len(written) > 2:
        return chr(int(written[2:], 16))
    return _CONTROLS.get(written[1], written[1]) if len(written) == 2 else written
