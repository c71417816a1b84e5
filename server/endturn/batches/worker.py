"""Run the stored batches that this server can answer.

Several servers may share a store. Of the processes that have the same models and keys, the one that
holds a lock runs the batches, and it also locks each batch while it runs it.
"""

import asyncio
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from endturn.batches.job import Job, UnfinishedError
from endturn.batches.outputs import readable_results, write_outputs
from endturn.batches.requests import InputError, Line, Requests
from endturn.batches.results import ForeignResultsError, Outcome
from endturn.core.concurrency import cancel_all, in_thread
from endturn.core.errors import RequestError
from endturn.store.batches import MODELS, BatchStore, errors_of
from endturn.store.database import StoreError
from endturn.store.objects import Object

log = logging.getLogger(__name__)

_TICK = 0.5
_BATCHES_AT_ONCE = 4
# A paused batch waits twice as long each time, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 120
# A line counts as failed if it gets a 500 in this many rounds while others succeed.
_MAX_ROUNDS = 3
_NO_ROOM = "The store is full (--max-store-bytes). The batch begins once you delete some files."


class _Running(NamedTuple):
    owner: bytes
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
    send: Callable[[bytes, Line], Awaitable[Outcome]]
    """Sends a line as the given owner."""
    models: Mapping[str, Object]
    """The fingerprints of the models that answer each endpoint."""
    owners: Collection[bytes]
    concurrency: int
    max_line_bytes: int
    _running: dict[str, _Running] = field(default_factory=dict)
    _pauses: dict[str, _Pause] = field(default_factory=dict)

    async def run(self) -> None:
        """Run batches until this task is cancelled."""
        kind = hashlib.sha256(repr((self.models, sorted(self.owners))).encode()).hexdigest()
        with await self._lock(f"lock-{kind[:16]}"):
            try:
                while True:
                    with suppress(StoreError):  # The store has logged the error.
                        await self._start_batches()
                    await asyncio.sleep(_TICK)
            finally:
                await cancel_all([each.task for each in self._running.values()])

    async def _lock(self, name: str) -> BinaryIO:
        while True:
            try:
                return self.store.open_locked(name)
            except BlockingIOError:
                await asyncio.sleep(_TICK)
            except OSError as error:
                log.error("Batches cannot run: %s.", error)
                await asyncio.sleep(_LONGEST_PAUSE)

    async def _start_batches(self) -> None:
        """Start waiting batches up to the limit. A key may always have its share, even past it."""
        self._running = {key: each for key, each in self._running.items() if not each.task.done()}
        waiting: dict[bytes, list[Object]] = {}
        unfinished = await self.store.unfinished()
        self._pauses = {b["id"]: p for _, b in unfinished if (p := self._pauses.get(b["id"]))}
        for owner, batch in unfinished:
            pause, ending = self._pauses.get(batch["id"], _Pause()), _must_end(batch)
            is_paused = time.monotonic() < pause.until and ending == pause.ending
            if batch["id"] in self._running or is_paused:
                continue
            if ending:  # Ending a batch needs no model and no key, so any server may do it.
                self._start(owner, batch)
            elif owner in self.owners and self._can_answer(batch):
                waiting.setdefault(owner, []).append(batch)
        held = Counter(each.owner for each in self._running.values())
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

    def _can_answer(self, batch: Object) -> bool:
        """Say whether the batch is for our models. One from store format 2 is for any model."""
        own = self.models[batch["endpoint"]]
        return bool(batch.get(MODELS, own) == own)

    def _start(self, owner: bytes, batch: Object) -> None:
        self._running[batch["id"]] = _Running(owner, asyncio.create_task(self._try(owner, batch)))

    async def _try(self, owner: bytes, batch: Object) -> None:
        """Run the batch, or pause it, which lets another batch run."""
        batch_id, rounds = batch["id"], self._pauses.get(batch["id"], _Pause()).rounds
        try:
            with self.store.open_locked(batch_id) as output:
                await self._run_or_fail(owner, batch_id, output)
            return
        except BlockingIOError:  # Another server is running the batch.
            pass
        # This is an outage, a stopping server or a full disk.
        except (RequestError, OSError) as error:
            if isinstance(error, OSError):
                error = StoreError(None, f"The server's store failed: {error.strerror}.")
            # An upstream's message may quote a prompt, so it stays out of the log.
            cause = "some lines are not done." if isinstance(error, UnfinishedError) else error
            log.warning("Batch %s is paused: %s", batch_id, cause)
            rounds += 1
            with suppress(StoreError):
                reason = f"{error} The batch is paused, and will be tried again."
                await self.store.explain_wait(owner, batch_id, error.code, reason)
        except Exception:
            log.exception("Batch %s could not be ended, and is paused.", batch_id)
            rounds += 1
        seconds = min(_SHORTEST_PAUSE * 2 ** max(rounds - 1, 0), _LONGEST_PAUSE)
        self._pauses[batch_id] = _Pause(rounds, time.monotonic() + seconds, _must_end(batch))

    async def _run_or_fail(self, owner: bytes, batch_id: str, output: BinaryIO) -> None:
        """Run the batch. After a lasting error, end it as failed with its results so far."""
        # Another server may have ended it or taken it up before we had its lock.
        batch = await self.store.reopen(owner, batch_id)
        if not batch or not (_must_end(batch) or self._can_answer(batch)):
            return
        try:
            await self._run(owner, batch, output)
            return
        except InputError as error:
            errors = errors_of(error.code, str(error))
        except ForeignResultsError:
            errors = errors_of("store_error", "Some of its results so far have been damaged.")
        except (RequestError, OSError):
            raise
        except Exception:
            log.exception("Batch %s hit a bug.", batch_id)
            errors = errors_of("internal_error", "The server failed. See its log.")
        # The stored batch has the latest counts.
        batch = await self.store.table.get(owner, batch_id) or batch
        results = readable_results(output)
        fields, outputs = await in_thread(write_outputs, self.store.files, batch, results)
        await self.store.end(owner, batch_id, "failed", fields | {"errors": errors}, outputs)

    async def _run(self, owner: bytes, batch: Object, output: BinaryIO) -> None:
        files = self.store.files
        try:  # The content of a deleted or expired file stays until its batches have ended.
            source = files.path({"id": batch["input_file_id"]}).open("rb")
        except FileNotFoundError:
            reason = "Its input file is no longer stored."
            raise InputError(None, reason, code="file_not_found") from None
        with source:
            requests = Requests(source, [batch["endpoint"]], self.max_line_bytes)
            async with aclosing(await Job.open(requests, output, batch["id"])) as job:
                status = await self._follow(owner, batch, job)
                if status == "expired":
                    reason = "The batch's 24 hours passed before this line's turn."
                    await job.refuse_remaining(RequestError(None, reason, code="batch_expired"))
                batch = batch | {"request_counts": _counts(job)}
                results = job.results.in_order()
                fields, outputs = await job.on_disk(write_outputs, files, batch, results)
        await self.store.end(owner, batch["id"], status, fields, outputs)

    async def _follow(self, owner: bytes, batch: Object, job: Job) -> str:
        """Run the job and keep the batch's counts current. Returns the status that it ends in."""
        running: list[asyncio.Task[None]] = []
        models = self.models[batch["endpoint"]]
        try:
            while not (status := _must_end(batch)):
                batch = await self.store.advance(owner, batch["id"], _counts(job), models) or batch
                running = running or [asyncio.create_task(self._run_lines(owner, batch, job))]
                if (await asyncio.wait(running, timeout=_TICK))[0]:
                    await self.store.advance(owner, batch["id"], _counts(job), models)
                    running[0].result()
                    return "completed"
            return status
        finally:
            await cancel_all(running)

    async def _run_lines(self, owner: bytes, batch: Object, job: Job) -> None:
        """Run the job. Raises `UnfinishedError` if a later round may finish more lines."""
        met_outage = False

        async def send(line: Line) -> Outcome:
            nonlocal met_outage
            outcome = await self.send(owner, line)
            met_outage |= not outcome.is_final and outcome.status != 500
            return outcome

        try:
            await job.run(send, self.concurrency)
        except UnfinishedError:
            # One line that always breaks must not withhold the others' results for a day.
            is_last = self._pauses.get(batch["id"], _Pause()).rounds + 1 >= _MAX_ROUNDS
            has_tried_all = job.remaining == job.results.unfinished
            if met_outage or not (is_last and has_tried_all and job.results.completed):
                raise


def _must_end(batch: Object) -> str | None:
    """Return the status that a cancelled or expired batch must end in, or None."""
    if batch["status"] == "cancelling":
        return "cancelled"
    return "expired" if time.time() >= batch["expires_at"] else None


def _counts(job: Job) -> Object:
    return {"total": job.total, "completed": job.results.completed, "failed": job.results.failed}
