"""Stored responses, each with the conversation that led to it.

A conversation takes space only for its new items, whether the caller names an earlier response or
sends everything again. An item stays while any response uses it, so a conversation outlives its
first responses.

When the store is full, the owner that uses the most space loses its oldest response. So a lone
owner can use the whole store, and no owner loses anything to one that uses more.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, NamedTuple

from endturn.store.database import Database
from endturn.store.schema import item_digest, read_chunks, write_chunks

_CONVERSATION = """
    WITH RECURSIVE path(number, parent, depth) AS (
        SELECT number, parent, 0 FROM items WHERE number = ?
        UNION ALL
        SELECT items.number, items.parent, depth + 1 FROM items, path
        WHERE items.number = path.parent
    )
    SELECT id, json, chunks FROM path JOIN items USING (number) ORDER BY depth DESC
"""
_DROP_UNUSED_ITEM = """
    DELETE FROM items WHERE number = ?1
        AND NOT EXISTS (SELECT 1 FROM items WHERE parent = ?1)
        AND NOT EXISTS (SELECT 1 FROM responses WHERE last_item = ?1)
"""
_BYTES_IN_USE = """
    SELECT (page_count - freelist_count) * page_size
        - (SELECT total(bytes) FROM usage WHERE kind = 'rows')
        -- A free chunk takes an eighth of a page, and its entry in the list about 12 bytes.
        - (SELECT coalesce(max(position), 0) * (512 + 12) FROM free_chunks)
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_LARGEST_OWNERS = """
    SELECT owner FROM usage WHERE kind = 'responses' AND bytes > 0 ORDER BY bytes DESC LIMIT 2
"""
_OLDEST = """
    SELECT id, last_item FROM responses WHERE owner = ? AND id != ? ORDER BY stored_at LIMIT 1
"""


class NoRoomError(Exception):
    """A response would fit only by evicting owners that use less space than its own."""


class StoredItem(NamedTuple):
    id: str | None
    """The id to find the item by. Only the server's own ids, which are unguessable, are given."""
    json: bytes


class Record(NamedTuple):
    id: str
    json: bytes
    input: Sequence[StoredItem]
    output: Sequence[StoredItem]


@dataclass(frozen=True, slots=True)
class ResponseStore:
    """Stores and finds responses. A lookup gives None for what is missing or another owner's."""

    database: Database
    max_bytes: int
    max_age: float

    async def add(self, owner: bytes, record: Record) -> None:
        """Store the response, or raise `NoRoomError` and change nothing."""

        def job(db: Connection) -> None:
            last_input, digest = _extend(db, owner, None, owner, record.input)
            last_item, _ = _extend(db, owner, last_input, digest, record.output)
            row = record.id, owner, time.time(), last_input, last_item
            query = "INSERT INTO responses VALUES (?, ?, ?, ?, ?, x'', ?)"
            db.execute(query, (*row, write_chunks(db, record.json)))
            self._trim(db, sparing=record.id)

        await self.database.write(job)

    async def response(self, owner: bytes, response_id: str) -> bytes | None:
        def job(db: Connection) -> bytes | None:
            row = self._find(db, "json, chunks", owner, response_id)
            return read_chunks(db, *row) if row else None

        return await self.database.read(job)

    async def conversation(
        self, owner: bytes, response_id: str, *, with_output: bool
    ) -> list[StoredItem] | None:
        def job(db: Connection) -> list[StoredItem] | None:
            last = self._find(db, "last_item" if with_output else "last_input", owner, response_id)
            if not last:
                return None
            rows = db.execute(_CONVERSATION, last)
            return [StoredItem(item_id, read_chunks(db, *text)) for item_id, *text in rows]

        return await self.database.read(job)

    async def items(self, owner: bytes, ids: Sequence[str], max_bytes: int) -> list[bytes | None]:
        """Look up items by id. Stop after the one that takes their total size past `max_bytes`."""

        def job(db: Connection) -> list[bytes | None]:
            self._expire(db)  # Items have no timestamp, so they expire only with their responses.
            found: list[bytes | None] = []
            size = 0
            for item_id in ids:
                query = "SELECT json, chunks FROM items WHERE id = ? AND owner = ?"
                row = db.execute(query, (item_id, owner)).fetchone()
                json = read_chunks(db, *row) if row else None
                found.append(json)
                if (size := size + len(json or b"")) > max_bytes:
                    break
            return found

        return await self.database.write(job)

    async def delete(self, owner: bytes, response_id: str) -> bool:
        def job(db: Connection) -> bool:
            if last := self._find(db, "last_item", owner, response_id):
                _remove(db, response_id, *last)
            return bool(last)

        return await self.database.write(job)

    async def trim(self) -> None:
        """Remove responses that are past the age limit or the size limit."""
        await self.database.write(self._trim)

    def _find(self, db: Connection, column: str, owner: bytes, response_id: str) -> Any:
        query = f"SELECT {column} FROM responses WHERE id = ? AND owner = ? AND stored_at > ?"
        return db.execute(query, (response_id, owner, time.time() - self.max_age)).fetchone()

    def _expire(self, db: Connection) -> None:
        query = "SELECT id, last_item FROM responses WHERE stored_at <= ?"
        for row in db.execute(query, (time.time() - self.max_age,)).fetchall():
            _remove(db, *row)

    def _trim(self, db: Connection, sparing: str = "") -> None:
        self._expire(db)
        while db.execute(_BYTES_IN_USE).fetchone()[0] > self.max_bytes:
            owners = [owner for [owner] in db.execute(_LARGEST_OWNERS)]
            if owners and (oldest := db.execute(_OLDEST, (owners[0], sparing)).fetchone()):
                _remove(db, *oldest)
            elif len(owners) > 1:
                raise NoRoomError
            else:
                return


def _extend(
    db: Connection, owner: bytes, last: int | None, digest: bytes, items: Sequence[StoredItem]
) -> tuple[int | None, bytes]:
    """Append items after item `last`, which has `digest`. Return the same pair for the new end."""
    digests = []
    for item in items:
        digests.append(digest := item_digest(digest, item.json))
    known = len(items)
    while known:
        query = "SELECT number FROM items WHERE digest = ?"
        if row := db.execute(query, (digests[known - 1],)).fetchone():
            [last] = row
            break
        known -= 1
    for item, own in zip(items[known:], digests[known:], strict=True):
        query = "INSERT INTO items VALUES (NULL, ?, ?, ?, ?, x'', ?)"
        last = db.execute(query, (last, own, owner, item.id, write_chunks(db, item.json))).lastrowid
    return last, digest


def _remove(db: Connection, response_id: str, item: int | None) -> None:
    """Delete a response, and each item of its conversation that nothing else uses."""
    db.execute("DELETE FROM responses WHERE id = ?", (response_id,))
    while item is not None:
        [parent] = db.execute("SELECT parent FROM items WHERE number = ?", (item,)).fetchone()
        item = parent if db.execute(_DROP_UNUSED_ITEM, (item,)).rowcount else None
