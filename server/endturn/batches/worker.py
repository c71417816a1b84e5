"""Run the stored batches that this server can answer.

Several servers may share a store. A batch is run by the one that holds its lease, and that one
renews the lease all the time. The others break a lease that they have seen stand still.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from endturn.batches.job import UnfinishedError
from endturn.batches.run import TICK, Host, Run, must_end
from endturn.core.concurrency import cancel_all
from endturn.core.errors import RequestError
from endturn.store.batches import NEEDS, BatchStore, Unfinished, errors_of
from endturn.store.database import StoreError
from endturn.store.leases import Beat, Lease, LeaseLostError
from endturn.store.objects import Object

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 4
# A lease is broken once this many looks in a row have found it unchanged. Counting looks needs no
# common clock, and the time that the database was away is not held against the lease's holder.
_LOOKS_AT_A_DEAD_LEASE = 20
# Other servers have this many looks to say that they have a model that we lack.
_LOOKS_FOR_A_MODEL = 4
# A paused batch waits twice as long each time, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 120
# A line counts as failed if it gets a 500 in this many rounds while others succeed.
_MAX_ROUNDS = 3
# If the database is away, a stopping server waits no longer than this to hand its batches over.
_HANDOVER_SECONDS = 5
_NO_ROOM = "The store is full (--max-store-bytes). The batch begins once you delete some files."


class _Running(NamedTuple):
    run: Run
    task: asyncio.Task[None]


class _Pause(NamedTuple):
    rounds: int = 0
    until: float = 0
    ending: str | None = None
    """The status that the batch was to end in. A new reason to end cuts the pause short."""


@dataclass(slots=True)
class Worker:
    """Polls the store, and runs a few batches at once, shared fairly among their keys."""

    store: BatchStore
    host: Host
    _running: dict[str, _Running] = field(default_factory=dict)
    _pauses: dict[str, _Pause] = field(default_factory=dict)
    _looks: Counter[tuple[str, Beat | None, bool]] = field(default_factory=Counter)
    """How many looks in a row have found each batch as it is now."""

    async def run(self) -> None:
        """Run batches until the server is stopping or this task is cancelled."""
        try:
            while not self.host.is_stopping:
                try:
                    await self._start_batches(await self._look())
                except StoreError:  # The store has logged the error.
                    self._looks.clear()
                await asyncio.sleep(TICK)
        finally:
            handover = asyncio.create_task(self._hand_over())
            try:
                await asyncio.shield(handover)
            finally:
                await handover

    async def _hand_over(self) -> None:
        """Leave every batch, so that another server can go on with it at once."""
        await cancel_all([each.task for each in self._running.values()])
        with suppress(TimeoutError):
            async with asyncio.timeout(_HANDOVER_SECONDS):
                await asyncio.gather(*(each.run.release() for each in self._running.values()))

    async def _look(self) -> list[Unfinished]:
        """Break the leases of dead servers, and return the batches that this one could start."""
        self._running = {key: each for key, each in self._running.items() if not each.task.done()}
        unfinished = await self.store.unfinished()
        self._pauses = {b["id"]: p for _, b, _ in unfinished if (p := self._pauses.get(b["id"]))}
        sights = [(batch["id"], beat, NEEDS in batch) for _, batch, beat in unfinished]
        self._looks = Counter({sight: self._looks[sight] + 1 for sight in sights})
        free = []
        for each, looks in zip(unfinished, self._looks.values(), strict=True):
            batch_id = each.batch["id"]
            if batch_id in self._running:
                continue
            if not each.beat:
                if await self._can_start(each.owner, each.batch, looks):
                    free.append(each)
            elif looks > _LOOKS_AT_A_DEAD_LEASE and await self.store.revoke(batch_id, each.beat):
                log.warning("The server that ran batch %s is gone. Another may go on.", batch_id)
        return free

    async def _can_start(self, owner: bytes, batch: Object, looks: int) -> bool:
        pause, ending = self._pauses.get(batch["id"], _Pause()), must_end(batch)
        if time.monotonic() < pause.until and ending == pause.ending:
            return False
        if ending:  # Ending a batch needs no model and no key, so any server may do it.
            return True
        # Until someone has read the input, nobody knows which models it needs.
        needs, offer = batch.get(NEEDS, {}), self.host.offer(owner, batch["endpoint"])
        if not self.host.has_key(owner) or offer.lacking(needs):
            return False
        if (complete := offer.complete(needs)) != needs:
            await self.store.complete_needs(owner, batch["id"], needs, complete)
        # A name that no server has is a mistake, for which its lines get their own errors.
        return all(complete.values()) or looks > _LOOKS_FOR_A_MODEL

    async def _start_batches(self, free: list[Unfinished]) -> None:
        """Start waiting batches up to the limit. A key may always have its share, even past it."""
        waiting: dict[bytes, list[Object]] = {}
        for owner, batch, _ in free:
            if must_end(batch):
                self._start(owner, batch)
            else:
                waiting.setdefault(owner, []).append(batch)
        held = Counter(each.run.lease.owner for each in self._running.values())
        share = max(_BATCHES_AT_ONCE // max(len(held.keys() | waiting.keys()), 1), 1)
        while waiting := {owner: batches for owner, batches in waiting.items() if batches}:
            owner = min(waiting, key=held.__getitem__)
            if held.total() >= _BATCHES_AT_ONCE and held[owner] >= share:
                return
            batch = waiting[owner].pop(0)
            # Results are never refused, so a queue of batches could otherwise fill the disk.
            if batch["status"] != "validating" or await self.store.files.has_room(owner):
                self._start(owner, batch)
                held[owner] += 1
            elif batch.get("errors") != errors_of("limit_exceeded", _NO_ROOM):
                await self.store.explain_wait(owner, batch["id"], "limit_exceeded", _NO_ROOM)

    def _start(self, owner: bytes, batch: Object) -> None:
        is_last_round = self._pauses.get(batch["id"], _Pause()).rounds + 1 >= _MAX_ROUNDS
        run = Run(self.store, self.host, Lease(owner, batch["id"]), is_last_round=is_last_round)
        self._running[batch["id"]] = _Running(run, asyncio.create_task(self._try(run, batch)))

    async def _try(self, run: Run, batch: Object) -> None:
        """Run the batch, or pause it, which lets another batch run and another server try it."""
        try:
            await run.run()
        # This is an outage, a stopping server or a full disk.
        except (RequestError, OSError) as error:
            if isinstance(error, OSError):
                reason = f"The input could not be copied to TMPDIR: {error.strerror}."
                error = StoreError(None, reason)
            if not self.host.is_stopping:
                # An upstream's message may quote a prompt, so it stays out of the log.
                cause = "some lines are not done." if isinstance(error, UnfinishedError) else error
                log.warning("Batch %s is paused: %s", batch["id"], cause)
                self._pause(batch)
                with suppress(StoreError, LeaseLostError):
                    await self.store.explain_pause(run.lease, error)
        except Exception:
            log.exception("Batch %s could not be ended, and is paused.", batch["id"])
            self._pause(batch)
        await run.release()
        if not self.host.is_stopping:
            with suppress(StoreError):  # An ended batch leaves its results, and perhaps its input.
                await self.store.trim()

    def _pause(self, batch: Object) -> None:
        rounds = self._pauses.get(batch["id"], _Pause()).rounds + 1
        seconds = min(_SHORTEST_PAUSE * 2 ** (rounds - 1), _LONGEST_PAUSE)
        self._pauses[batch["id"]] = _Pause(rounds, time.monotonic() + seconds, must_end(batch))
