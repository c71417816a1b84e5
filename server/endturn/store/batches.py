"""Stored batches, from their creation until some time after their end."""

import fcntl
import json
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from sqlite3 import Connection
from typing import BinaryIO

from endturn.core.errors import NotFoundError
from endturn.store.database import Database
from endturn.store.files import FileStore
from endturn.store.objects import Object, ObjectTable

MODELS = "models"
"""The field of a batch that has the fingerprint of each model that may answer it, by name."""

_WINDOW_SECONDS = 24 * 3600
ENDED = ("completed", "failed", "expired", "cancelled")
# A batch's results so far are in this folder under its id. Once it has ended, an empty file with
# the id of its output file stays there until that has been fetched.
_FOLDER = "batches"


class BatchStore:
    def __init__(self, database: Database, max_bytes: int, max_age: float) -> None:
        self.files = FileStore(database, max_bytes, max_age)
        self.table = ObjectTable(database, "batches")
        self.folder = database.folder / _FOLDER
        self._database = database
        self._max_age = max_age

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
        """With their owners, from the oldest."""
        query = "SELECT owner, json FROM batches WHERE expires_at IS NULL ORDER BY number"
        rows = await self._database.read(lambda db: db.execute(query).fetchall())
        return [(owner, json.loads(text)) for owner, text in rows]

    def open_locked(self, name: str) -> BinaryIO:
        """Open or create a file in the folder. Raises `BlockingIOError` if another has it open."""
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
        """Return the batch if it is unfinished. Otherwise remove its needless file of results."""
        batch = await self.table.get(owner, batch_id)
        if batch and batch["status"] not in ENDED:
            return batch
        (self.folder / batch_id).unlink(missing_ok=True)
        return None

    async def advance(
        self, owner: bytes, batch_id: str, counts: Object, models: Object
    ) -> Object | None:
        def change(_: Connection, batch: Object) -> None:
            if counts != batch["request_counts"]:  # So whatever it waited for is over.
                batch.pop("errors", None)
            batch.setdefault(MODELS, models)
            batch["request_counts"] = counts
            if batch["status"] == "validating":
                _enter(batch, "in_progress")

        return await self._change(owner, batch_id, change)

    async def explain_wait(self, owner: bytes, batch_id: str, code: str, reason: str) -> None:
        """Tell the batch's caller why it is not going on."""
        errors = errors_of(code, reason)
        await self._change(owner, batch_id, lambda _, batch: batch.update(errors=errors))

    async def cancel(self, owner: bytes, batch_id: str) -> Object | None:
        def change(_: Connection, batch: Object) -> None:
            if batch["status"] in ("validating", "in_progress"):
                _enter(batch, "cancelling")

        return await self._change(owner, batch_id, change)

    async def end(
        self, owner: bytes, batch_id: str, status: str, fields: Object, files: Mapping[str, Object]
    ) -> None:
        """`files` are by the field that names each. They appear at once with the status."""

        def change(db: Connection, batch: Object) -> None:
            batch.pop("errors", None)  # It no longer waits.
            batch |= fields | {name: file["id"] for name, file in files.items()}
            _enter(batch, "cancelled" if batch["status"] == "cancelling" else status)
            for file in files.values():
                self.files.put(db, owner, file)

        if output := files.get("output_file_id"):
            (self.folder / output["id"]).touch()
        await self._change(owner, batch_id, change)
        (self.folder / batch_id).unlink(missing_ok=True)
        await self.files.trim()  # Its input file may have been kept only for its sake.

    def mark_fetched(self, file: Object) -> None:
        (self.folder / file["id"]).unlink(missing_ok=True)

    async def trim(self) -> None:
        query = "DELETE FROM batches WHERE expires_at <= ?"
        await self._database.write(lambda db: db.execute(query, (time.time(),)).rowcount)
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
                expiry = time.time() + self._max_age if batch["status"] in ENDED else None
                self.table.put(db, owner, batch, expiry)
            return batch

        return await self._database.write(job)


def errors_of(code: str, message: str) -> Object:
    """Build a batch's `errors` field from one cause."""
    return {"object": "list", "data": [{"code": code, "message": message}]}


def has_unfetched_results(state_dir: Path) -> bool:
    """Tell whether the store has results of a running batch, or an output file never fetched."""
    folder = state_dir / _FOLDER
    return any(path.stat().st_size for path in folder.glob("batch_*")) or any(
        (state_dir / "files" / mark.name).exists() for mark in folder.glob("file-*")
    )


def _enter(batch: Object, status: str) -> None:
    batch |= {"status": status, f"{status}_at": int(time.time())}
