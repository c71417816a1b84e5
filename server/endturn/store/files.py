"""Stored files: the requests of batches, and their results."""

import asyncio
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import BinaryIO

from endturn.errors import RequestError
from endturn.store.database import Database, StoreError
from endturn.store.objects import Object, ObjectTable

# Content is written before its row. Without one for this long, its writer has been killed.
_ORPHAN_SECONDS = 3600


class FileStore:
    def __init__(self, database: Database, max_bytes: int, max_age: float) -> None:
        self.table = ObjectTable(database, "files")
        self._folder = database.folder / "files"
        self._max_bytes = max_bytes
        self._max_age = max_age

    def path(self, file: Object) -> Path:
        return self._folder / str(file["id"])

    async def add(self, owner: bytes, source: BinaryIO, name: str, lifetime: int | None) -> Object:
        file = self.describe(name, "batch", lifetime)

        def copy() -> None:
            with self.writing(file) as content:
                shutil.copyfileobj(source, content)

        def job(db: Connection) -> None:
            self._expire(db)
            query = "SELECT total(json_extract(json, '$.bytes')) FROM files"
            if db.execute(query).fetchone()[0] + file["bytes"] > self._max_bytes:
                self.path(file).unlink()
                reason = f"the stored files would pass {self._max_bytes} bytes (--max-store-bytes)."
                raise RequestError("file", f"{reason} Delete some.", code="limit_exceeded")
            self.put(db, owner, file)

        await asyncio.to_thread(copy)
        await self.table.database.write(job)
        return file

    def describe(self, name: str, purpose: str, lifetime: int | None) -> Object:
        now = int(time.time())
        return {
            "id": f"file-{secrets.token_hex(12)}",
            "object": "file",
            "bytes": 0,
            "created_at": now,
            "expires_at": now + int(min(lifetime or self._max_age, self._max_age)),
            "filename": name,
            "purpose": purpose,
            "status": "processed",
        }

    @contextmanager
    def writing(self, file: Object) -> Iterator[BinaryIO]:
        """It blocks. The file is listed only after `put`."""
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            with self.path(file).open("wb") as content:
                yield content
                file["bytes"] = content.tell()
                content.flush()
                os.fsync(content)
        except OSError as error:
            self.path(file).unlink(missing_ok=True)
            raise StoreError(None, f"The server's store failed: {error.strerror}.") from None

    def put(self, db: Connection, owner: bytes, file: Object) -> None:
        self.table.put(db, owner, file, file["expires_at"])

    async def delete(self, owner: bytes, file_id: str) -> bool:
        def job(db: Connection) -> bool:
            if file := self.table.find(db, owner, file_id):
                self._remove(db, file_id)
            return bool(file)

        return await self.table.database.write(job)

    async def trim(self) -> None:
        def job(db: Connection) -> None:
            self._expire(db)
            known = {file_id for [file_id] in db.execute("SELECT id FROM files")}
            for path in self._folder.glob("file-*"):
                with suppress(OSError):
                    if path.name not in known and path.stat().st_mtime < orphaned_before:
                        path.unlink()

        orphaned_before = time.time() - _ORPHAN_SECONDS
        await self.table.database.write(job)

    def _expire(self, db: Connection) -> None:
        query = "SELECT id FROM files WHERE expires_at <= ?"
        for [file_id] in db.execute(query, (time.time(),)).fetchall():
            self._remove(db, file_id)

    def _remove(self, db: Connection, file_id: str) -> None:
        db.execute("DELETE FROM files WHERE id = ?", (file_id,))
        (self._folder / file_id).unlink(missing_ok=True)
