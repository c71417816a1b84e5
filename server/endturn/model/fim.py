"""Find a model's fill-in-the-middle (FIM) tokens in its vocabulary.

No file of a checkpoint says how a FIM prompt is laid out, so the markers' names decide that.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Side = Literal["prefix", "suffix"]
"""The text before the cursor, or the text after it."""

# A marker is a name in brackets, as in `<|fim_prefix|>`, `▁<PRE>` or `[SUFFIX]`.
_MARKER = re.compile(r"▁?([<\[][\[|\uff5c]?)([A-Za-z][A-Za-z_▁-]*)[\]|\uff5c]?[>\]]")
_SEPARATORS = re.compile(r"[_▁-]")


class _Scheme(NamedTuple):
    steps: tuple[tuple[str, Side | None], ...]
    """Each marker's name without separators, and the text that follows it."""
    bracket: str | None = None
    """The opening bracket, if the names alone do not tell this scheme from another."""


def _prefix_first(prefix: str, suffix: str, middle: str) -> _Scheme:
    return _Scheme(((prefix, "prefix"), (suffix, "suffix"), (middle, None)))


_SCHEMES = (
    _Scheme((("fimsuffix", "suffix"), ("fimprefix", "prefix"), ("fimmiddle", None)), "<["),
    _prefix_first("fimprefix", "fimsuffix", "fimmiddle"),
    _prefix_first("fimbegin", "fimhole", "fimend"),
    _prefix_first("codeprefix", "codesuffix", "codemiddle"),
    _prefix_first("prefix", "suffix", "middle"),
    _prefix_first("PRE", "SUF", "MID"),
    # These vocabularies have a [MIDDLE] too, but their prompts do not use it.
    _Scheme((("SUFFIX", "suffix"), ("PREFIX", "prefix"))),
)
# A middle ends where its document does, and a model that was tuned for chat may list none of these.
_ENDS = frozenset(
    {
        *("endoftext", "endofsentence", "eos", "EOT", "MIDDLE", "fimpad"),
        *("filesep", "fileseparator", "fimsep", "filename", "reponame", "fimrepo"),
    }
)


@dataclass(frozen=True, slots=True)
class FimToken:
    id: int
    text: str
    before: Side | None = None
    """The text that follows this token in a prompt, if any."""


@dataclass(frozen=True, slots=True)
class FimFormat:
    """How a model is asked for the text between a prefix and a suffix, and how it ends that."""

    markers: tuple[FimToken, ...]
    """The prompt's markers, in order."""
    stop_tokens: tuple[FimToken, ...]
    """The tokens that end a middle, besides the model's end tokens. The markers are among them."""

    def sketch(self) -> str:
        return "".join(m.text + (f"{{{m.before}}}" if m.before else "") for m in self.markers)


def find_fim(vocabulary: Mapping[str, int], vocab_size: int) -> FimFormat | None:
    """Return the first scheme for which the model has every marker, in one kind of bracket."""
    by_bracket: defaultdict[str, dict[str, FimToken]] = defaultdict(dict)
    ends = set()
    found = (marker for marker in map(_MARKER.fullmatch, vocabulary) if marker)
    for marker in sorted(found, key=lambda each: vocabulary[each[0]]):
        token, name = FimToken(vocabulary[marker[0]], marker[0]), _SEPARATORS.sub("", marker[2])
        if token.id < vocab_size:  # A family's tokenizer may have tokens that one model lacks.
            by_bracket[marker[1]].setdefault(name, token)
            ends |= {token} if name in _ENDS else set()
    for scheme in _SCHEMES:
        for bracket, named in by_bracket.items():
            if scheme.bracket in (None, bracket) and all(name in named for name, _ in scheme.steps):
                steps = [(named[name], side) for name, side in scheme.steps]
                stops = sorted(ends.union(token for token, _ in steps), key=lambda each: each.id)
                markers = (FimToken(token.id, token.text, side) for token, side in steps)
                return FimFormat(tuple(markers), tuple(stops))
    return None
