"""Stored batches. Each is kept from its creation until some time after it ends."""

import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.core.errors import NotFoundError, RequestError
from endturn.store import leases
from endturn.store.database import Database, now
from endturn.store.files import FileStore
from endturn.store.leases import Beat, Lease
from endturn.store.objects import Object, ObjectTable
from endturn.store.results import Part, ResultStore, add_parts
from endturn.store.tables import batch_leases, batch_results, batches, contents, files

MODELS = "models"
"""The batch field with the fingerprint behind each name of the server that accepted it."""
NEEDS = "needs"
"""The batch field with the fingerprint behind each name that its lines use, once they are read."""
ENDED = ("completed", "failed", "expired", "cancelled")

_IS_UNFINISHED = batches.c.expires_at.is_(None)
HAS_UNFETCHED_RESULTS = sa.select(
    sa.exists().where(_IS_UNFINISHED, sa.exists().where(batch_results.c.batch == batches.c.id))
    | sa.exists().where(contents.c.is_awaited, contents.c.file == files.c.id)
)
"""Whether the store has a running batch's results, or an output file that was never fetched."""

_WINDOW_SECONDS = 24 * 3600
_UNFINISHED = (
    sa.select(batches.c.owner, batches.c.json, batch_leases.c.token, batch_leases.c.renewals)
    .outerjoin(batch_leases, batch_leases.c.batch == batches.c.id)
    .where(_IS_UNFINISHED)
    .order_by(batches.c.number)
)

_Change = Callable[[Connection, Object], None]


class Unfinished(NamedTuple):
    owner: bytes
    batch: Object
    beat: Beat | None
    """None if no server holds the batch's lease."""


class BatchStore:
    """Creates batches, moves them through their statuses, and deletes them when they expire.

    A method that writes under a `Lease` raises `LeaseLostError` if it has been revoked.
    """

    def __init__(self, database: Database, max_bytes: int, max_age: float) -> None:
        self.files = FileStore(database, max_bytes, max_age)
        self.results = ResultStore(database)
        self.table = ObjectTable(database, "batches")
        self._database = database
        self._max_age = max_age

    async def add(self, owner: bytes, fields: Object) -> Object:
        created_at = int(time.time())
        batch = {
            "id": f"batch_{secrets.token_hex(12)}",
            "object": "batch",
            "status": "validating",
            "created_at": created_at,
            "expires_at": created_at + _WINDOW_SECONDS,
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            **fields,
        }

        def job(db: Connection) -> None:
            if not self.files.table.find(db, owner, fields["input_file_id"]):
                raise NotFoundError("input_file_id", "the file has just been deleted.")
            self.files.check_room(db, owner, "input_file_id")
            self.table.put(db, owner, batch, None)

        await self._database.write(job)
        return batch

    async def unfinished(self) -> list[Unfinished]:
        """Return the batches that have not ended, oldest first."""
        return await self._database.read(
            lambda db: [
                Unfinished(owner, json.loads(text), Beat(token, renewals) if token else None)
                for owner, text, token, renewals in db.execute(_UNFINISHED)
            ]
        )

    async def is_running(self, batch_id: str) -> bool:
        return bool(await self._database.read(lambda db: leases.token_of(db, batch_id)))

    async def cancel(self, owner: bytes, batch_id: str) -> Object | None:
        def change(_: Connection, batch: Object) -> None:
            if batch["status"] in ("validating", "in_progress"):
                _set_status(batch, "cancelling")

        return await self._database.write(lambda db: self._change(db, owner, batch_id, change))

    async def explain_wait(self, owner: bytes, batch_id: str, code: str, reason: str) -> None:
        """Record in the `errors` of a batch that nobody runs why it is waiting."""
        await self._change_idle(owner, batch_id, {}, {"errors": errors_of(code, reason)})

    async def complete_needs(
        self, owner: bytes, batch_id: str, old: Mapping[str, object], new: Mapping[str, object]
    ) -> None:
        """Replace the needs of a batch that nobody runs, unless another server has done so."""
        await self._change_idle(owner, batch_id, {NEEDS: old}, {NEEDS: new})

    async def claim(self, lease: Lease) -> Object | None:
        """Take the lease and return the batch, unless it has ended or another server runs it."""

        def job(db: Connection) -> Object | None:
            batch = self.table.find(db, lease.owner, lease.batch_id)
            return batch if batch and batch["status"] not in ENDED and lease.take(db) else None

        return await self._database.write(job)

    async def renew(self, lease: Lease) -> Object:
        """Show that the lease's holder lives, and return the batch as it is now."""

        def job(db: Connection) -> Object:
            lease.renew(db)
            if not (batch := self.table.find(db, lease.owner, lease.batch_id)):
                raise leases.LeaseLostError  # The batch has moved to its key's name.
            return batch

        return await self._database.write(job)

    async def release(self, lease: Lease) -> None:
        await self._database.write(lease.release)

    async def revoke(self, batch_id: str, beat: Beat) -> bool:
        """End another server's lease, unless that has been renewed since `beat`."""
        return await self._database.write(lambda db: leases.revoke(db, batch_id, beat))

    async def set_needs(self, lease: Lease, needs: Mapping[str, object]) -> None:
        await self._change_held(lease, lambda _, batch: batch.update({NEEDS: needs}))

    async def begin(self, lease: Lease, total: int) -> None:
        """Record that the input has been read, and how many lines it has."""

        def change(_: Connection, batch: Object) -> None:
            batch["request_counts"]["total"] = total
            if batch["status"] == "validating":
                batch.pop("errors", None)
                _set_status(batch, "in_progress")

        await self._change_held(lease, change)

    async def add_results(self, lease: Lease, parts: Sequence[Part]) -> None:
        """Store results, and count them in the same transaction."""

        def change(db: Connection, batch: Object) -> None:
            for name, more in add_parts(db, lease.batch_id, parts).items():
                batch["request_counts"][name] += more
                if more:  # Progress means that any wait is over.
                    batch.pop("errors", None)

        await self._change_held(lease, change)

    async def explain_pause(self, lease: Lease, error: RequestError) -> None:
        errors = errors_of(error.code, f"{error} The batch is paused, and will be tried again.")
        await self._change_held(lease, lambda _, batch: batch.update(errors=errors))

    async def end(
        self, lease: Lease, status: str, fields: Object, outputs: Mapping[str, Object]
    ) -> None:
        """Set the final status, and in the same transaction add `outputs`, keyed by batch field."""

        def change(db: Connection, batch: Object) -> None:
            batch.pop("errors", None)  # Drop the explanation of any wait.
            batch |= fields | {name: file["id"] for name, file in outputs.items()}
            _set_status(batch, "cancelled" if batch["status"] == "cancelling" else status)
            for name, file in outputs.items():
                self.files.put(db, lease.owner, file, is_awaited=name == "output_file_id")
            lease.release(db)

        await self._change_held(lease, change)

    async def trim(self) -> None:
        """Delete what has expired, and what was kept only for batches that have ended."""
        query = batches.delete().where(batches.c.expires_at <= sa.bindparam("now"))
        await self._database.write(lambda db: db.execute(query, {"now": now(db)}).rowcount)
        await self.files.trim()
        await self.results.trim()

    async def _change_idle(self, owner: bytes, batch_id: str, old: Object, new: Object) -> None:
        """Set the fields `new` if nobody runs the batch, and it still has the fields `old`."""

        def change(db: Connection, batch: Object) -> None:
            if old.items() <= batch.items() and not leases.token_of(db, batch_id):
                batch |= new

        await self._database.write(lambda db: self._change(db, owner, batch_id, change))

    async def _change_held(self, lease: Lease, change: _Change) -> None:
        def job(db: Connection) -> None:
            lease.check(db)
            if not self._change(db, lease.owner, lease.batch_id, change):
                raise leases.LeaseLostError  # The batch has moved to its key's name.

        await self._database.write(job)

    def _change(
        self, db: Connection, owner: bytes, batch_id: str, change: _Change
    ) -> Object | None:
        batch = self.table.find(db, owner, batch_id)
        if batch and batch["status"] not in ENDED:
            change(db, batch)
            expiry = now(db) + self._max_age if batch["status"] in ENDED else None
            self.table.put(db, owner, batch, expiry)
        return batch


def errors_of(code: str, message: str) -> Object:
    """Build a batch's `errors` field from one cause."""
    return {"object": "list", "data": [{"code": code, "message": message}]}


def _set_status(batch: Object, status: str) -> None:
    batch |= {"status": status, f"{status}_at": int(time.time())}
