"""Stored batches. Each is kept from its creation until some time after it ends."""

import fcntl
import json
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.core.errors import NotFoundError
from endturn.store.database import Database, now
from endturn.store.files import FileStore
from endturn.store.objects import Object, ObjectTable
from endturn.store.tables import batches

MODELS = "models"
"""The batch field that maps each model that may answer the batch to its fingerprint."""

_WINDOW_SECONDS = 24 * 3600
ENDED = ("completed", "failed", "expired", "cancelled")
# This folder holds each running batch's results so far, named by the batch's id. When a batch
# ends, an empty marker named by its output file's id stays here until that file is fetched.
_FOLDER = "batches"


class BatchStore:
    """Creates batches, moves them through their statuses, and deletes them when they expire."""

    def __init__(self, database: Database, max_bytes: int, max_age: float) -> None:
        self.files = FileStore(database, max_bytes, max_age)
        self.table = ObjectTable(database, "batches")
        self._database = database
        self._max_age = max_age

    @property
    def folder(self) -> Path:
        assert self._database.folder
        return self._database.folder / _FOLDER

    async def add(self, owner: bytes, fields: Object) -> Object:
        now = int(time.time())
        batch = {
            "id": f"batch_{secrets.token_hex(12)}",
            "object": "batch",
            "status": "validating",
            "created_at": now,
            "expires_at": now + _WINDOW_SECONDS,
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

    async def unfinished(self) -> list[tuple[bytes, Object]]:
        """Return the batches that have not ended, with their owners, oldest first."""
        query = sa.select(batches.c.owner, batches.c.json).where(batches.c.expires_at.is_(None))
        rows = await self._database.read(
            lambda db: db.execute(query.order_by(batches.c.number)).all()
        )
        return [(owner, json.loads(text)) for owner, text in rows]

    def open_locked(self, name: str) -> BinaryIO:
        """Open or create a file in the folder. Raise `BlockingIOError` if it is already locked."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        (path := self.folder / name).touch()
        file = path.open("r+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise
        return file

    async def reopen(self, owner: bytes, batch_id: str) -> Object | None:
        """Return the batch if it is unfinished. Otherwise delete its leftover results file."""
        batch = await self.table.get(owner, batch_id)
        if batch and batch["status"] not in ENDED:
            return batch
        (self.folder / batch_id).unlink(missing_ok=True)
        return None

    async def advance(
        self, owner: bytes, batch_id: str, counts: Object, models: Object
    ) -> Object | None:
        """Record a batch's progress, and return the batch."""

        def change(_: Connection, batch: Object) -> None:
            if counts != batch["request_counts"]:  # Progress means that any wait is over.
                batch.pop("errors", None)
            batch.setdefault(MODELS, models)
            batch["request_counts"] = counts
            if batch["status"] == "validating":
                _set_status(batch, "in_progress")

        return await self._change(owner, batch_id, change)

    async def explain_wait(self, owner: bytes, batch_id: str, code: str, reason: str) -> None:
        """Record in the batch's `errors` why it is waiting."""
        errors = errors_of(code, reason)
        await self._change(owner, batch_id, lambda _, batch: batch.update(errors=errors))

    async def cancel(self, owner: bytes, batch_id: str) -> Object | None:
        def change(_: Connection, batch: Object) -> None:
            if batch["status"] in ("validating", "in_progress"):
                _set_status(batch, "cancelling")

        return await self._change(owner, batch_id, change)

    async def end(
        self, owner: bytes, batch_id: str, status: str, fields: Object, files: Mapping[str, Object]
    ) -> None:
        """Set the final status, and in the same transaction add `files`, keyed by batch field."""

        def change(db: Connection, batch: Object) -> None:
            batch.pop("errors", None)  # Drop the explanation of any wait.
            batch |= fields | {name: file["id"] for name, file in files.items()}
            _set_status(batch, "cancelled" if batch["status"] == "cancelling" else status)
            for file in files.values():
                self.files.put(db, owner, file)

        if output := files.get("output_file_id"):
            (self.folder / output["id"]).touch()
        await self._change(owner, batch_id, change)
        (self.folder / batch_id).unlink(missing_ok=True)
        await self.files.trim()  # An expired input file may have been kept only for this batch.

    def mark_fetched(self, file: Object) -> None:
        (self.folder / file["id"]).unlink(missing_ok=True)

    async def trim(self) -> None:
        query = batches.delete().where(batches.c.expires_at <= sa.bindparam("now"))
        await self._database.write(lambda db: db.execute(query, {"now": now(db)}).rowcount)
        await self.files.trim()
        for mark in self.folder.glob("file-*"):
            if not self.files.path({"id": mark.name}).exists():
                mark.unlink(missing_ok=True)

    async def _change(
        self, owner: bytes, batch_id: str, change: Callable[[Connection, Object], None]
    ) -> Object | None:
        def job(db: Connection) -> Object | None:
            batch = self.table.find(db, owner, batch_id)
            if batch and batch["status"] not in ENDED:
                change(db, batch)
                expiry = now(db) + self._max_age if batch["status"] in ENDED else None
                self.table.put(db, owner, batch, expiry)
            return batch

        return await self._database.write(job)


def errors_of(code: str, message: str) -> Object:
    """Build a batch's `errors` field from one cause."""
    return {"object": "list", "data": [{"code": code, "message": message}]}


def has_unfetched_results(state_dir: Path) -> bool:
    """Return whether the store has a running batch's results, or an output file never fetched."""
    folder = state_dir / _FOLDER
    return any(path.stat().st_size for path in folder.glob("batch_*")) or any(
        (state_dir / "files" / mark.name).exists() for mark in folder.glob("file-*")
    )


def _set_status(batch: Object, status: str) -> None:
    batch |= {"status": status, f"{status}_at": int(time.time())}
