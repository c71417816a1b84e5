"""Stored files: the requests of batches, their results, and texts for prompts.

Files, batches and conversations share one size limit. Below it, any owner can add more. Past it,
only an owner that is within its equal share can, because nothing here is deleted to make room.
"""

import asyncio
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.core.errors import RequestError
from endturn.store.database import Database, now, store_failed
from endturn.store.objects import Object, ObjectTable
from endturn.store.tables import JsonField, batches, files, usage

# Content is written before its row. If it has no row after this long, its writer was killed.
_ORPHAN_SECONDS = 3600
_USAGE = sa.select(usage.c.owner, usage.c.bytes).where(usage.c.kind == "files")
_IN_USE = sa.select(JsonField(batches.c.json, "input_file_id")).where(
    batches.c.expires_at.is_(None)
)
_EXPIRE = (
    files.delete()
    .where(files.c.expires_at <= sa.bindparam("now"), files.c.id.not_in(_IN_USE))
    .returning(files.c.id)
)


class FileStore:
    """Keeps each file's content on disk, and its metadata in the database."""

    def __init__(self, database: Database, max_bytes: int, max_age: float) -> None:
        self.table = ObjectTable(database, "files")
        self._max_bytes = max_bytes
        self._share = max_bytes // database.owner_count
        self._max_age = max_age

    @property
    def _folder(self) -> Path:
        assert self.table.database.folder
        return self.table.database.folder / "files"

    def path(self, file: Object) -> Path:
        return self._folder / str(file["id"])

    async def add(
        self,
        owner: bytes,
        source: BinaryIO,
        name: str,
        lifetime: int | None,
        purpose: str = "batch",
    ) -> Object:
        file = self.describe(name, purpose, lifetime)

        def copy() -> None:
            with self.writing(file) as content:
                shutil.copyfileobj(source, content)

        def job(db: Connection) -> None:
            # An empty file needs room too.
            self.check_room(db, owner, "file", max(file["bytes"], 1))
            self.put(db, owner, file)

        await asyncio.to_thread(copy)
        try:
            await self.table.database.write(job)
        except RequestError:
            self._discard(file)
            raise
        return file

    async def has_room(self, owner: bytes) -> bool:
        """Return whether the owner may begin work whose results will be stored."""
        return await self.table.database.read(lambda db: self._fits(db, owner, 0))

    def check_room(self, db: Connection, owner: bytes, param: str, size: int = 0) -> None:
        """Raise an error about `param` unless the owner may add `size` bytes."""
        self._expire(db)
        if not self._fits(db, owner, size):
            reason = (
                f"the stored files, batches and conversations would exceed {self._max_bytes} bytes "
                f"(--max-store-bytes), and this API key's would exceed its share of "
                f"{self._share}. Delete some files or conversations."
            )
            raise RequestError(param, reason, code="limit_exceeded")

    def describe(self, name: str, purpose: str, lifetime: int | None) -> Object:
        """Build the metadata of a new file, without storing it."""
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
        """Open the file's content for blocking writes. The file is listed only after `put`."""
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            with self.path(file).open("wb") as content:
                yield content
                file["bytes"] = content.tell()
                content.flush()
                os.fsync(content)
        except BaseException as error:
            self._discard(file)
            if isinstance(error, OSError):
                raise store_failed(error) from None
            raise

    def put(self, db: Connection, owner: bytes, file: Object) -> None:
        self.table.put(db, owner, file, file["expires_at"])

    async def delete(self, owner: bytes, file_id: str) -> bool:
        """Hide the file at once. Its content stays while an unfinished batch reads it."""

        def job(db: Connection) -> bool:
            if file := self.table.find(db, owner, file_id):
                db.execute(files.update().where(files.c.id == file_id).values(expires_at=0))
                self._expire(db)
            return bool(file)

        return await self.table.database.write(job)

    async def trim(self) -> None:
        """Remove expired files, and content that has no row."""
        database = self.table.database
        await database.write(self._expire)
        rows = await database.read(lambda db: set(db.scalars(sa.select(files.c.id))))
        await asyncio.to_thread(self._remove_orphans, rows)

    def _fits(self, db: Connection, owner: bytes, size: int) -> bool:
        used: dict[bytes, int] = dict(db.execute(_USAGE).all())
        total, own = sum(used.values()), used.get(owner, 0)
        return bool(total + size <= self._max_bytes or own + size <= self._share)

    def _expire(self, db: Connection) -> None:
        for file_id in db.scalars(_EXPIRE, {"now": now(db)}).all():
            (self._folder / file_id).unlink(missing_ok=True)

    def _remove_orphans(self, known: set[str]) -> None:
        for path in self._folder.glob("file-*"):
            with suppress(OSError):
                if path.name not in known and path.stat().st_mtime < time.time() - _ORPHAN_SECONDS:
                    path.unlink()

    def _discard(self, file: Object) -> None:
        with suppress(OSError):  # If this fails, `trim` removes the orphan later.
            self.path(file).unlink()
