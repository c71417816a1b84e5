"""Choose the llama-server slot for a sequence, so that none reuses another scope's tokens.

llama-server has no cache salt. Left to choose, it gives a prompt the slot that holds its longest
prefix, whoever sent that.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from endturn.engines.base import EngineRequest
from endturn.engines.history import shared_length

# As in llama-server, a slot is preferred once it holds this share of the prompt.
_USEFUL_SHARE = 0.1


@dataclass(slots=True)
class Slot:
    number: int
    scope: str | None = None
    """The cache scope whose tokens the slot holds, or None if that is not certain."""
    prompt_ids: list[int] = field(default_factory=list)


class Slots:
    """Lends each sequence a slot, and keeps it for all of that sequence's requests."""

    def __init__(self, count: int, *, separates_caches: bool) -> None:
        self._places = asyncio.Semaphore(count)
        self._separates_caches = separates_caches
        self._free = [Slot(number) for number in range(count)]  # Least recently used first.

    @asynccontextmanager
    async def hold(self, sequence: EngineRequest) -> AsyncIterator[Slot | None]:
        """Wait for a free slot. Yield None if llama-server may choose the slot itself."""
        async with self._places:
            if not (self._separates_caches or sequence.routing.cache_scope):
                yield None
                return
            slot = self._choose(sequence.routing.cache_scope, sequence.prompt_ids)
            self._free.remove(slot)
            # If keys came after the start, llama-server's RAM cache is on and may fill any slot.
            if slot.scope != sequence.routing.cache_scope or not self._separates_caches:
                # The sequence may be abandoned before it replaces the other scope's tokens.
                slot.scope = None
            slot.prompt_ids = sequence.prompt_ids
            try:
                yield slot
            finally:
                self._free.append(slot)

    def _choose(self, scope: str, ids: list[int]) -> Slot:
        def reusable(slot: Slot) -> int:
            return shared_length(slot.prompt_ids, ids) if slot.scope == scope else 0

        best = max(self._free, key=reusable)
        return best if reusable(best) > _USEFUL_SHARE * len(ids) else self._free[0]
