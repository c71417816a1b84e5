"""The results of a stored batch, which go to the database as their lines end."""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from endturn.batches.requests import Line, Survey
from endturn.batches.results import Outcome, Results
from endturn.store.batches import BatchStore
from endturn.store.database import StoreError
from endturn.store.leases import Lease
from endturn.store.results import Part, State, first_group, split

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class StoredResults(Results):
    """Writes the results that came during one commit together in the next.

    While the store fails, results wait in memory. Their lines wait too, so no others start.
    """

    def __init__(self, store: BatchStore, lease: Lease, survey: Survey) -> None:
        super().__init__(survey, lease.batch_id)
        self._store = store
        self._lease = lease
        self._unwritten = deque[Part]()
        self._written = 0
        self._writing = asyncio.Lock()

    async def load(self) -> None:
        """Learn which lines are done already."""
        async for number, state in self._store.results.states(self._lease.batch_id):
            self._count(number, state)

    async def add(self, *ended: tuple[Line, Outcome]) -> None:
        for line, outcome in ended:
            state = State.after(outcome.status)
            self._unwritten += split(line.number, state, self._encode(line, outcome))
        await self.flush()

    async def flush(self) -> None:
        """Write what waits, even if its line was cancelled. This lasts as long as an outage."""
        # A caller that also wrote what came after it would leave one result for each commit.
        goal = self._written + len(self._unwritten)
        async with self._writing:
            while self._written < goal:
                await self._write(parts := first_group(self._unwritten))
                self._written += len(parts)
                for part in parts:
                    self._unwritten.popleft()
                    if part.is_last:
                        self._count(part.line, part.state)

    async def _write(self, parts: list[Part]) -> None:
        is_paused = False
        while True:
            try:
                # A commit whose reply was lost is made twice, which changes nothing.
                return await self._store.add_results(self._lease, parts)
            except StoreError as error:
                if not is_paused:
                    log.warning("Batch %s is paused: %s", self._lease.batch_id, error)
                    with suppress(StoreError):  # A full disk may still have room for the reason.
                        await self._store.explain_pause(self._lease, error)
                is_paused = True
            await asyncio.sleep(_RETRY_SECONDS)
