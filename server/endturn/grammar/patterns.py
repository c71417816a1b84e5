"""Find a regular expression's anchors, and the features that xgrammar would drop or misread."""

import re
from typing import NamedTuple

_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?(?:P?<\w+>|<?.)|.", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_UNDERSTOOD_ESCAPE = re.compile(r"\\(?:[dDsSwWfnrtvux]|[^A-Za-z0-9])")
_PLAIN_GROUP = re.compile(r"\((?:\?:|\?P?<\w+>)?")
_NUL = re.compile(r"\x00|\\x00|\\u0000")
_ESCAPED_IN_JSON = re.compile(r'["\x00-\x1f]|\\[\\fnrtv]|\\(?:x|u00)(?:[01].|22|5[cC])')
_DOT = r"[^\n\r\u2028\u2029]"  # xgrammar's own dot also matches line breaks.


class Branch(NamedTuple):
    """One top-level alternative of a pattern, and the ends that it is anchored to."""

    regex: str
    at_start: bool
    at_end: bool


def branches(pattern: str) -> list[Branch]:
    found: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            found.append([])
        else:
            found[-1].append(_DOT if piece == "." else piece)
    return [Branch("".join(each), each[:1] == ["^"], each[-1:] == ["$"]) for each in found]


def unsupported_feature(pattern: str) -> str | None:
    """Describe the first feature of the pattern that xgrammar would not enforce, if any."""
    if "\0" in pattern:
        return "a NUL character"
    pieces = ["|", *_PIECE.findall(pattern), "|"]
    depth = 0
    for before, piece, after in zip(pieces, pieces[1:], pieces[2:], strict=False):
        depth += piece.startswith("(") - (piece == ")")
        if piece.startswith("(") and not _PLAIN_GROUP.fullmatch(piece):
            return f"the lookaround or flag '{piece}'"
        if piece in ("^", "$") and (depth or (before if piece == "^" else after) != "|"):
            return f"'{piece}' in the middle"
        if piece.startswith("[") and re.search(r"\[:\w+:\]$", piece):
            return "a POSIX character class"
        for escape in _ESCAPE.findall(piece):
            if not _UNDERSTOOD_ESCAPE.fullmatch(escape):
                return f"the escape '{escape}'"
    return "a NUL character" if _NUL.search(_outside_classes(pieces)) else None


def fits_json_string(pattern: str) -> bool:
    """Whether xgrammar can enforce the pattern on a JSON string.

    xgrammar matches the string as JSON writes it, so the pattern must need no escaped character.
    """
    pieces = _PIECE.findall(pattern)
    allows_backslash = any(
        r"\\" in _ESCAPE.findall(piece) for piece in pieces if not piece.startswith("[^")
    )
    return not (
        unsupported_feature(pattern)
        or allows_backslash
        or _ESCAPED_IN_JSON.search(_outside_classes(pieces))
    )


def _outside_classes(pieces: list[str]) -> str:
    return "".join(piece for piece in pieces if not piece.startswith("["))
