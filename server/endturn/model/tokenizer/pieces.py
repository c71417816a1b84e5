"""Tokenize only the part of a prompt that has not been seen before.

A tokenizer first splits its text at added tokens, and no later step looks across one. So cutting a
text just before such a token does not change its ids, and the pieces can be cached.
"""

import re
import string
import sys
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer, normalizers

from endturn.core.cache import Cache
from endturn.model.tokenizer.batch import BatchEncoder

# A shorter piece costs more to cache than to tokenize.
_MIN_PIECE_LENGTH = 256
# A token with another first character could be stripped by, or extend, the token before it.
_OPENERS = tuple(string.punctuation.replace("_", ""))


class PieceEncoder:
    """Cuts a prompt before those `candidates` where that is always safe, and caches the pieces."""

    def __init__(
        self, tokenizer: Tokenizer, candidates: Iterable[AddedToken], max_bytes: int
    ) -> None:
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        normalizer = tokenizer.normalizer
        normalizes = normalizer is not None and not (
            isinstance(normalizer, normalizers.Sequence) and len(normalizer) == 0
        )
        cuts = {
            # An lstrip token absorbs the spaces before it, so no cut may separate them.
            re.escape(t.content) + (rf"(?<!\s{re.escape(t.content)})" if t.lstrip else "")
            for t in candidates
            if t.content.startswith(_OPENERS)
            and not (t.single_word or (t.normalized and normalizes))
            and not _can_overlap(t.content, added)
        }
        self.can_cut = bool(cuts)
        self._cuts = re.compile("|".join(sorted(cuts)) or "(?!)")
        self._cache: Cache[list[int]] = Cache("tokens", max_bytes)
        # Sharing one int object for each id saves allocations in caching and joining pieces.
        self._ids = list(range(max(tokenizer.get_vocab().values()) + 1))

    def encode(self, encoder: BatchEncoder, text: str, salt: str | None) -> list[int]:
        pieces = self._cut(text)
        known = {p: self._cache.get(salt, (encoder, p)) for p in pieces}
        new = [piece for piece, ids in known.items() if ids is None]
        found = {piece: ids for piece, ids in known.items() if ids is not None}
        hits = sum(len(found.get(piece, ())) for piece in pieces)
        for piece, encoded in zip(new, encoder.encode(new), strict=True):
            ids = found[piece] = [self._ids[i] for i in encoded]
            size = sys.getsizeof(piece) + sys.getsizeof(ids)
            self._cache.put(salt, (encoder, piece), ids, size)
        whole: list[int] = []
        for piece in pieces:
            whole += found[piece]
        self._cache.count(len(whole), hits)
        return whole

    def _cut(self, text: str) -> list[str]:
        pieces, start = [], 0
        while cut := self._cuts.search(text, start + _MIN_PIECE_LENGTH):
            pieces.append(text[start : cut.start()])
            start = cut.start()
        return [*pieces, text[start:]]


def _can_overlap(text: str, tokens: list[str]) -> bool:
    """Whether a match of one of the tokens could take the place of a match of this one."""
    listed = "\0".join(["", *tokens, ""])
    return (
        listed.count(text) > 1
        or any(token in text for token in tokens if token != text)
        or any(f"{text[:i]}\0" in listed or f"\0{text[i:]}" in listed for i in range(1, len(text)))
    )
