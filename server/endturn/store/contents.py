"""The content of stored files, in pieces that are written, read and erased a few at a time.

A content is written before its file's row, and erased after that row is deleted. Without a row it
stays only while it is held, and whoever writes or reads it renews that hold. So an upload whose
server died is cleaned up, and deleting a file does not break a download.
"""

import math
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.core.errors import NotFoundError
from endturn.store.driver import StoreError, now
from endturn.store.tables import content_pieces as pieces
from endturn.store.tables import contents, files

if TYPE_CHECKING:  # Opening a database uses this module, to move old files into it.
    from endturn.store.database import Database

PIECE_BYTES = 2**20
"""The size of every piece but the last. This is part of the store's format."""
# When SQLite moves a row, it can leave a copy that `secure_delete` does not clear. Only what is in
# the row's first page ever moves, so each piece begins with a page of zeros.
_PADDING = bytes(4096)
_ERASED_AT_ONCE = 4
_WRITE_HOLD_SECONDS = 60
# This is short enough for a deleted file to be gone within a minute of its last download.
_READ_HOLD_SECONDS = 20


class GoneError(NotFoundError):
    def __init__(self, file_id: str) -> None:
        super().__init__("file_id", f"'{file_id}' has been deleted.")


class Contents:
    """Streams contents in and out. Each is known by its file's id."""

    def __init__(self, database: "Database") -> None:
        self._database = database

    async def write(
        self, file_id: str, source: AsyncIterable[bytes], check: Callable[[Connection], None]
    ) -> int:
        """Store a content and return its size. Each transaction first calls `check`.

        The content is erased again unless `complete` follows within a minute.
        """
        size = 0

        def job(db: Connection, piece: bytes, position: int) -> None:
            check(db)
            if not position:
                create(db, file_id)
            _hold_written(db, file_id, now(db) + _WRITE_HOLD_SECONDS)
            add_piece(db, file_id, position, piece)

        async for piece in _in_pieces(source):
            await self._database.write(partial(job, piece=piece, position=size // PIECE_BYTES))
            size += len(piece)
        return size

    async def read(
        self, file_id: str, start: int = 0, stop: int | None = None
    ) -> AsyncIterator[bytes]:
        """Yield the bytes from `start` up to `stop`. Raises `GoneError`."""
        query = sa.select(contents.c.size).where(_is_whole(file_id))
        if (size := await self._database.read(lambda db: db.scalar(query))) is None:
            raise GoneError(file_id)
        stop = size if stop is None else stop
        positions = range(start // PIECE_BYTES, math.ceil(stop / PIECE_BYTES))
        renew_at = -math.inf
        for position in positions:
            if position < positions[-1] and time.monotonic() > renew_at:
                renew_at = time.monotonic() + _READ_HOLD_SECONDS / 4
                with suppress(StoreError):  # A full disk must not keep anyone from downloading.
                    await self._database.write(partial(_hold_read, file_id=file_id))
            piece = await self._database.read(partial(_piece, file_id=file_id, position=position))
            offset = position * PIECE_BYTES
            yield piece[max(start - offset, 0) : stop - offset]

    async def mark_fetched(self, file_id: str) -> None:
        change = contents.update().filter_by(file=file_id, is_awaited=True).values(is_awaited=False)
        await self._database.write(lambda db: db.execute(change).rowcount)

    async def erase(self, file_id: str, *, is_abandoned: bool = False) -> None:
        """Erase the content, unless it has a file or is held. Its writer may abandon its hold."""

        def step(db: Connection) -> bool:
            is_free = _is_free(math.inf if is_abandoned else now(db))
            doom = contents.update().where(contents.c.file == file_id, is_free)
            if not db.execute(doom.values(held_until=None)).rowcount:
                return False
            some = sa.select(pieces.c.position).filter_by(file=file_id).limit(_ERASED_AT_ONCE)
            erase = pieces.delete().filter_by(file=file_id).where(pieces.c.position.in_(some))
            if db.execute(erase).rowcount == _ERASED_AT_ONCE:
                return True
            db.execute(contents.delete().filter_by(file=file_id))
            return False

        await self._database.write_in_steps(step)

    async def trim(self) -> None:
        """Erase every content that has no file and is not held."""

        def find(db: Connection) -> list[str]:
            return list(db.scalars(sa.select(contents.c.file).where(_is_free(now(db)))))

        for file_id in await self._database.read(find):
            await self.erase(file_id)


def complete(db: Connection, file_id: str, size: int, *, is_awaited: bool) -> None:
    """Mark a content as complete, in the transaction that adds its file."""
    _hold_written(db, file_id, 0, size=size, is_awaited=is_awaited)


def add_piece(db: Connection, file_id: str, position: int, piece: bytes) -> None:
    db.execute(pieces.insert(), {"file": file_id, "position": position, "data": _PADDING + piece})


def create(db: Connection, file_id: str) -> None:
    db.execute(contents.insert(), {"file": file_id, "held_until": 0, "is_awaited": False})


def _hold_written(db: Connection, file_id: str, until: float, **values: object) -> None:
    change = contents.update().where(_is_whole(file_id)).values(held_until=until, **values)
    if not db.execute(change).rowcount:
        raise StoreError(None, "The file was given up, since storing it stalled. Try again.")


def _hold_read(db: Connection, file_id: str) -> None:
    until = now(db) + _READ_HOLD_SECONDS
    db.execute(contents.update().where(_is_whole(file_id)).values(held_until=until))


def _piece(db: Connection, file_id: str, position: int) -> bytes:
    data = db.scalar(sa.select(pieces.c.data).filter_by(file=file_id, position=position))
    if data is None:
        raise GoneError(file_id)
    return bytes(data[len(_PADDING) :])


def _is_whole(file_id: str) -> sa.ColumnElement[bool]:
    return (contents.c.file == file_id) & contents.c.held_until.is_not(None)


def _is_free(moment: float) -> sa.ColumnElement[bool]:
    has_file = sa.exists().where(files.c.id == contents.c.file)
    return (sa.func.coalesce(contents.c.held_until, 0) < moment) & ~has_file


async def _in_pieces(source: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    waiting = bytearray()
    async for more in source:
        waiting += more
        while len(waiting) >= PIECE_BYTES:
            yield bytes(waiting[:PIECE_BYTES])
            del waiting[:PIECE_BYTES]
    if waiting:
        yield bytes(waiting)
