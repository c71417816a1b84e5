"""Caches the KV of recent prompts, so that choices, beams and later turns skip what they share."""

from collections import deque
from dataclasses import dataclass

from endturn.engines.history import shared_length
from endturn.engines.transformers.paths.batch import KeyValues

_MAX_PROMPTS = 32


@dataclass(frozen=True, slots=True)
class _Entry:
    salt: str
    ids: list[int]
    key_values: KeyValues


class PrefixCache:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._entries: deque[_Entry] = deque(maxlen=_MAX_PROMPTS)

    def longest_prefix(self, ids: list[int], salt: str) -> KeyValues:
        """Return the KV of the longest cached prefix, short of the last token, which must run."""
        head = ids[:-1]
        matches = [(shared_length(e.ids, head), e) for e in self._entries if e.salt == salt]
        length, entry = max(matches, key=lambda match: match[0], default=(0, None))
        if entry is None or length == 0:
            return []
        return [(keys[:, :, :length], values[:, :, :length]) for keys, values in entry.key_values]

    def add(self, ids: list[int], salt: str, key_values: KeyValues) -> None:
        if len(ids) > self._max_tokens or any(
            (entry.salt, entry.ids) == (salt, ids) for entry in self._entries
        ):
            return
        try:
            # The tensors are copied because they are views of larger buffers.
            self._entries.append(_Entry(salt, ids, [(k.clone(), v.clone()) for k, v in key_values]))
        except (MemoryError, RuntimeError):  # The request can go on without the copy.
            self.clear()
        while sum(len(entry.ids) for entry in self._entries) > self._max_tokens:
            self._entries.popleft()

    def clear(self) -> None:
        self._entries.clear()
