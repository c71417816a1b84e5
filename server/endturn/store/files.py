"""Stored files: the requests of batches, their results, and texts for prompts.

Files, batches and conversations share one size limit. Below it, any owner can add more. Past it,
only an owner that is within its equal share can, because nothing here is deleted to make room.
"""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import BinaryIO

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.core.errors import RequestError
from endturn.store.contents import PIECE_BYTES, Contents, complete, create
from endturn.store.database import Database, StoreError, now
from endturn.store.objects import Object, ObjectTable
from endturn.store.tables import JsonField, batches, files, usage

_USAGE = sa.select(usage.c.owner, usage.c.bytes).where(usage.c.kind == "files")
_IN_USE = sa.select(JsonField(batches.c.json, "input_file_id")).where(
    batches.c.expires_at.is_(None)
)
_EXPIRE = files.delete().where(
    files.c.expires_at <= sa.bindparam("now"), files.c.id.not_in(_IN_USE)
)


class FileStore:
    """Adds, deletes and expires files, within the size limit."""

    def __init__(self, database: Database, max_bytes: int, max_age: float) -> None:
        self.table = ObjectTable(database, "files")
        self.contents = Contents(database)
        self._database = database
        self._max_bytes = max_bytes
        self._max_age = max_age

    async def add(
        self,
        owner: bytes,
        source: BinaryIO,
        name: str,
        lifetime: int | None,
        purpose: str = "batch",
    ) -> Object:
        file = self.describe(name, purpose, lifetime)
        file["bytes"] = source.seek(0, os.SEEK_END)
        source.seek(0)

        async def pieces() -> AsyncIterator[bytes]:
            while piece := await asyncio.to_thread(source.read, PIECE_BYTES):
                yield piece

        def check_room(db: Connection) -> None:
            self.check_room(
                db, owner, "file", max(file["bytes"], 1)
            )  # An empty file needs room too.

        def job(db: Connection) -> None:
            check_room(db)
            self.put(db, owner, file)

        try:
            await self.contents.write(file["id"], pieces(), check_room)
            await self._database.write(job)
        except RequestError:
            with suppress(StoreError):  # Otherwise `trim` erases it later.
                await self.contents.erase(file["id"], is_abandoned=True)
            raise
        return file

    async def has_room(self, owner: bytes) -> bool:
        """Return whether the owner may begin work whose results will be stored."""
        return await self._database.read(lambda db: self._fits(db, owner, 0))

    def check_room(self, db: Connection, owner: bytes, param: str, size: int = 0) -> None:
        """Raise an error about `param` unless the owner may add `size` bytes."""
        if self._fits(db, owner, size):
            return
        _expire(db)
        if not self._fits(db, owner, size):
            reason = (
                f"the stored files, batches and conversations would exceed {self._max_bytes} bytes "
                f"(--max-store-bytes), and this API key's would exceed its share of "
                f"{self._share}. Delete some files or conversations."
            )
            raise RequestError(param, reason, code="limit_exceeded")

    def describe(self, name: str, purpose: str, lifetime: int | None) -> Object:
        """Build the metadata of a new file, without storing it."""
        created_at = int(time.time())
        return {
            "id": f"file-{secrets.token_hex(12)}",
            "object": "file",
            "bytes": 0,
            "created_at": created_at,
            "expires_at": created_at + int(min(lifetime or self._max_age, self._max_age)),
            "filename": name,
            "purpose": purpose,
            "status": "processed",
        }

    def put(self, db: Connection, owner: bytes, file: Object, *, is_awaited: bool = False) -> None:
        """List a file whose content has been written. `is_awaited` is for a batch's output."""
        if not file["bytes"]:  # A content begins with its first piece, and this has none.
            create(db, file["id"])
        complete(db, file["id"], file["bytes"], is_awaited=is_awaited)
        self.table.put(db, owner, file, file["expires_at"])

    async def delete(self, owner: bytes, file_id: str) -> bool:
        """Hide the file at once. Its content stays while an unfinished batch reads it."""

        def job(db: Connection) -> bool:
            if file := self.table.find(db, owner, file_id):
                db.execute(files.update().where(files.c.id == file_id).values(expires_at=0))
                _expire(db)
            return bool(file)

        if is_found := await self._database.write(job):
            with suppress(StoreError):  # Otherwise `trim` erases it later.
                await self.contents.erase(file_id)
        return is_found

    async def trim(self) -> None:
        """Remove expired files, and content that has no file."""
        await self._database.write(_expire)
        await self.contents.trim()

    @property
    def _share(self) -> int:
        return self._max_bytes // self._database.owner_count

    def _fits(self, db: Connection, owner: bytes, size: int) -> bool:
        used: dict[bytes, int] = dict(db.execute(_USAGE).all())
        total, own = sum(used.values()), used.get(owner, 0)
        return bool(total + size <= self._max_bytes or own + size <= self._share)


def _expire(db: Connection) -> None:
    db.execute(_EXPIRE, {"now": now(db)})
