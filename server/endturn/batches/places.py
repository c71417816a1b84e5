"""Share the sequences that an engine runs at once, its places, among the keys that run batches."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class _Claim:
    sequences: int
    places: int = 0
    is_granted: asyncio.Event = field(default_factory=asyncio.Event)


class Places:
    """The places that batches may fill. The key that holds the fewest is served first."""

    def __init__(self, size: Callable[[], int]) -> None:
        """`size` returns the current number of places. It is called when a line starts or ends."""
        self._size = size
        self._held = Counter[bytes]()
        self._waiting: dict[bytes, deque[_Claim]] = {}

    @asynccontextmanager
    async def take(self, owner: bytes, sequences: int) -> AsyncIterator[int]:
        """Wait for a place for each sequence, and give the number that was taken.

        A line that is wider than its key's share gets the whole share, so that it still runs.
        """
        claim = _Claim(sequences)
        self._waiting.setdefault(owner, deque()).append(claim)
        try:
            self._grant()
            await claim.is_granted.wait()
            yield claim.places
        finally:
            if claim.places:
                self._held -= Counter({owner: claim.places})
            else:
                self._dequeue(owner, claim)
            self._grant()

    def _grant(self) -> None:
        size = self._size()
        while self._waiting:
            owner = min(self._waiting, key=self._held.__getitem__)
            claim = self._waiting[owner][0]
            share = max(size // len(self._held.keys() | self._waiting.keys()), 1)
            places = min(claim.sequences, share)
            if self._held.total() + places > size:
                return
            self._dequeue(owner, claim)
            self._held[owner] += places
            claim.places = places
            claim.is_granted.set()

    def _dequeue(self, owner: bytes, claim: _Claim) -> None:
        """Remove the claim, and move its key to the end so that equal keys take turns."""
        claims = self._waiting.pop(owner)
        claims.remove(claim)
        if claims:
            self._waiting[owner] = claims
