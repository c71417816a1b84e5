"""Stored batches, from their creation until some time after their end."""

import json
import secrets
import time
from collections.abc import Callable, Mapping
from sqlite3 import Connection

from endturn.store.database import Database
from endturn.store.files import FileStore
from endturn.store.objects import Object, ObjectTable

_WINDOW_SECONDS = 24 * 3600
_ENDED = ("completed", "failed", "expired", "cancelled")


class BatchStore:
    def __init__(self, database: Database, max_bytes: int, max_age: float) -> None:
        self.files = FileStore(database, max_bytes, max_age)
        self.table = ObjectTable(database, "batches")
        self.folder = database.folder / "batches"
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
        await self._database.write(lambda db: self.table.put(db, owner, batch, None))
        return batch

    async def unfinished(self) -> list[tuple[bytes, Object]]:
        """With their owners, from the oldest."""
        query = "SELECT owner, json FROM batches WHERE expires_at IS NULL ORDER BY number"
        rows = await self._database.read(lambda db: db.execute(query).fetchall())
        return [(owner, json.loads(text)) for owner, text in rows]

    async def advance(self, owner: bytes, batch_id: str, counts: Object) -> Object | None:
        def change(_: Connection, batch: Object) -> None:
            batch["request_counts"] = counts
            if batch["status"] == "validating":
                _enter(batch, "in_progress")

        return await self._change(owner, batch_id, change)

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
            batch |= fields | {name: file["id"] for name, file in files.items()}
            _enter(batch, "cancelled" if batch["status"] == "cancelling" else status)
            for file in files.values():
                self.files.put(db, owner, file)

        await self._change(owner, batch_id, change)

    async def trim(self) -> None:
        query = "DELETE FROM batches WHERE expires_at <= ?"
        await self._database.write(lambda db: db.execute(query, (time.time(),)).rowcount)
        await self.files.trim()

    async def _change(
        self, owner: bytes, batch_id: str, change: Callable[[Connection, Object], None]
    ) -> Object | None:
        def job(db: Connection) -> Object | None:
            batch = self.table.find(db, owner, batch_id)
            if batch and batch["status"] not in _ENDED:
                change(db, batch)
                expiry = time.time() + self._max_age if batch["status"] in _ENDED else None
                self.table.put(db, owner, batch, expiry)
            return batch

        return await self._database.write(job)


def _enter(batch: Object, status: str) -> None:
    batch |= {"status": status, f"{status}_at": int(time.time())}
