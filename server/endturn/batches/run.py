"""Run one stored batch for as long as this server holds its lease."""

import asyncio
import logging
import tempfile
import time
from contextlib import aclosing, suppress
from typing import BinaryIO, NamedTuple, Protocol

from endturn.batches.job import Job, UnfinishedError
from endturn.batches.models import Fingerprints, Offer, needs_of
from endturn.batches.outputs import write_outputs
from endturn.batches.requests import InputError, Line, Requests
from endturn.batches.results import Outcome
from endturn.batches.stored_results import StoredResults
from endturn.core.concurrency import cancel_all, in_thread
from endturn.core.errors import RequestError
from endturn.store.batches import MODELS, NEEDS, BatchStore, errors_of
from endturn.store.contents import GoneError
from endturn.store.database import StoreError
from endturn.store.leases import Lease, LeaseLostError
from endturn.store.objects import Object

log = logging.getLogger(__name__)

TICK = 0.5
"""The seconds between two renewals of a lease, and between two looks for work."""


class Host(Protocol):
    """The server that runs batches. A reload can change any of its answers."""

    @property
    def is_stopping(self) -> bool: ...

    @property
    def concurrency(self) -> int: ...

    @property
    def max_line_bytes(self) -> int: ...

    def has_key(self, owner: bytes) -> bool: ...

    def offer(self, owner: bytes, endpoint: str) -> Offer: ...

    async def send(self, owner: bytes, line: Line) -> Outcome: ...


class _NotOursError(Exception):
    """This server lacks the batch's key or one of its models, or it is stopping."""


class _Ending(NamedTuple):
    status: str
    fields: Object
    files: dict[str, Object]


class Run:
    """One server's turn at one batch."""

    def __init__(self, store: BatchStore, host: Host, lease: Lease, *, is_last_round: bool) -> None:
        """With `is_last_round`, a line that still gets a 500 while others succeed has failed."""
        self.lease = lease
        self._store = store
        self._host = host
        self._is_last_round = is_last_round
        self._batch: Object = {}
        self._results: StoredResults | None = None

    async def run(self) -> None:
        """Take the lease, and run the batch until it ends or this server has to leave it.

        A `RequestError` or an `OSError` means that the batch should be tried again later.
        """
        if not (batch := await self._store.claim(self.lease)):
            return
        self._batch = batch
        work = asyncio.create_task(self._work())
        try:
            while not (await asyncio.wait([work], timeout=TICK))[0]:
                with suppress(StoreError):  # The store has logged the error.
                    self._batch = await self._store.renew(self.lease)
            await self._store.end(self.lease, *work.result())
        except LeaseLostError:
            log.warning("Batch %s has been taken over by another server.", self.lease.batch_id)
        except _NotOursError:
            pass
        finally:
            await cancel_all([work])

    async def release(self) -> None:
        """Store the last results and give up the lease. It may be called more than once."""
        with suppress(StoreError, LeaseLostError):
            if self._results:
                await self._results.flush()
            await self._store.release(self.lease)

    async def _work(self) -> _Ending:
        """Run the batch. After a lasting error, it fails with its results so far."""
        errors = None
        try:
            status = await self._run_input()
        except InputError as error:
            status, errors = "failed", errors_of(error.code, str(error))
        except (RequestError, OSError, LeaseLostError, _NotOursError):
            raise
        except Exception:
            log.exception("Batch %s hit a bug.", self.lease.batch_id)
            status, errors = (
                "failed",
                errors_of("internal_error", "The server failed. See its log."),
            )
        batch = await self._store.renew(self.lease)
        fields, files = await write_outputs(self._store, self.lease, batch)
        return _Ending(status, fields | ({"errors": errors} if errors else {}), files)

    async def _run_input(self) -> str:
        """Run the lines that are not done, and return the status that the batch ends in."""
        batch = self._batch
        if must_end(batch) == "cancelled" and batch["request_counts"]["total"]:
            return "cancelled"
        # Lines run out of order, which a local copy of the input makes cheap.
        with tempfile.TemporaryFile() as source:
            await self._copy_input(source)
            requests = Requests(source, [batch["endpoint"]], self._host.max_line_bytes)
            survey = await in_thread(requests.survey)
            needs = {} if must_end(batch) else await self._find_needs(batch, survey.models)
            await self._store.begin(self.lease, survey.total)
            self._results = StoredResults(self._store, self.lease, survey)
            await self._results.load()
            async with aclosing(Job(requests, survey, self._results)) as job:
                status = must_end(batch) or await self._follow(job, needs)
                if status == "expired":
                    reason = "The batch's 24 hours passed before this line's turn."
                    await job.refuse_remaining(RequestError(None, reason, code="batch_expired"))
        return status

    async def _copy_input(self, copy: BinaryIO) -> None:
        try:  # The content of a deleted or expired file stays until its batches have ended.
            async for piece in self._store.files.contents.read(self._batch["input_file_id"]):
                await asyncio.to_thread(copy.write, piece)
        except GoneError:
            reason = "Its input file is no longer stored."
            raise InputError(None, reason, code="file_not_found") from None

    async def _find_needs(self, batch: Object, names: set[str]) -> Fingerprints:
        """Return the models that the batch needs, if this server is to run it now."""
        if (needs := batch.get(NEEDS)) is None:
            needs = needs_of(names, batch.get(MODELS, {}))
            await self._store.set_needs(self.lease, needs)
            if not all(needs.values()):  # Another server may have the model behind that name.
                raise _NotOursError
        if self._offer().lacking(needs):
            raise _NotOursError
        return dict(needs)

    def _offer(self) -> Offer:
        return self._host.offer(self.lease.owner, self._batch["endpoint"])

    async def _follow(self, job: Job, needs: Fingerprints) -> str:
        """Run the job until it ends, is cancelled or expires. Returns the batch's last status."""
        assert self._results
        running = asyncio.create_task(self._run_lines(job, needs))
        try:
            while not (status := must_end(self._batch)):
                if (await asyncio.wait([running], timeout=TICK / 4))[0]:
                    break
        finally:
            await cancel_all([running])
        await self._results.flush()
        if not status:
            running.result()
        return status or "completed"

    async def _run_lines(self, job: Job, needs: Fingerprints) -> None:
        """Run the job. Raises `UnfinishedError` if a later round may finish more lines."""
        met_outage = False

        async def send(line: Line) -> Outcome:
            nonlocal met_outage
            outcome = await self._send(line, needs.get(line.model))
            met_outage |= not outcome.is_final and outcome.status != 500
            return outcome

        try:
            await job.run(send, self._host.concurrency)
        except UnfinishedError:
            # One line that always breaks must not withhold the others' results for a day.
            has_tried_all = job.remaining == job.results.unfinished
            if met_outage or not (self._is_last_round and has_tried_all and job.results.completed):
                raise

    async def _send(self, line: Line, need: str | None) -> Outcome:
        host, owner = self._host, self.lease.owner
        name = self._offer().name_for(line.model, need)
        if name is None or host.is_stopping or not host.has_key(owner):
            raise _NotOursError
        if name != line.model:
            line = line._replace(body=line.body | {"model": name})
        outcome = await host.send(owner, line)
        # After a reload while the line waited for its place, another model may have answered.
        if self._offer().name_for(name, need) != name or not host.has_key(owner):
            raise _NotOursError
        return outcome


def must_end(batch: Object) -> str | None:
    """Return the status that a cancelled or expired batch must end in, or None."""
    if batch["status"] == "cancelling":
        return "cancelled"
    return "expired" if time.time() >= batch["expires_at"] else None
