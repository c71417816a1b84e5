"""Stored responses, each with the conversation that led to it.

A conversation takes space only for its new items, whether the caller names an earlier response or
sends everything again. An item stays while any response uses it, so a conversation outlives its
first responses.

When the store is full, the owner that uses the most space loses its oldest response. So a lone
owner can use the whole store, and no owner loses anything to one that uses more.

A background response is stored from its start. The process that runs it renews a lease in its row,
and learns there that it was cancelled. Whoever finds the lease run out marks it as failed.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, NamedTuple

from endturn.core.errors import RequestError
from endturn.store.database import Database
from endturn.store.schema import item_digest, read_chunks, write_chunks

RUNNING = ("queued", "in_progress")
# This is far longer than a write waits for the file's lock.
_LEASE_SECONDS = 30
_PIECES_AT_ONCE = 16

_INSERT = """
    INSERT INTO responses (
        id, owner, stored_at, last_input, last_item, json, chunks, status, lease_until, event_bytes
    ) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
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
    SELECT id, last_item FROM responses WHERE owner = ? AND id != ? AND coalesce(lease_until, 0) < ?
    ORDER BY stored_at LIMIT 1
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


class StoredResponse(NamedTuple):
    json: bytes
    status: str | None
    """The status of a background response, where that overrides the one in `json`."""
    has_events: bool


class Events(NamedTuple):
    """Whole events of a background response's stream, which begin at byte `start` of it."""

    start: int
    data: bytes


@dataclass(frozen=True, slots=True)
class ResponseStore:
    """Stores and finds responses. A lookup gives None for what is missing or another owner's."""

    database: Database
    max_bytes: int
    max_age: float

    async def add(self, owner: bytes, record: Record) -> None:
        """Store the response, or raise `NoRoomError` and change nothing."""

        def job(db: Connection) -> None:
            _insert(db, owner, record)
            self._trim(db, sparing=record.id, refusing=owner)

        await self.database.write(job)

    async def begin(self, owner: bytes, record: Record, *, has_events: bool) -> None:
        """Like `add`, for a background response. Call `renew` regularly, and then `finish`."""

        def job(db: Connection) -> None:
            lease_until = time.time() + _LEASE_SECONDS
            _insert(db, owner, record, "queued", lease_until, 0 if has_events else None)
            self._trim(db, refusing=owner)

        await self.database.write(job)

    async def renew(self, owner: bytes, response_id: str, events: Events) -> bool:
        """Renew the lease and add the events. Return False if the response should stop."""
        query = """
            UPDATE responses SET status = 'in_progress', stored_at = ?, lease_until = ?
            WHERE id = ? AND status IN (?, ?)
        """

        def job(db: Connection) -> bool:
            _add_events(db, owner, response_id, events)
            now = time.time()
            values = now, now + _LEASE_SECONDS, response_id, *RUNNING
            return db.execute(query, values).rowcount > 0

        return await self.database.write(job)

    async def finish(
        self,
        owner: bytes,
        record: Record,
        events: Events,
        also: Callable[[Connection], object] | None = None,
    ) -> str | None:
        """Replace a background response with its result, and run `also` in that transaction.

        A response that was cancelled, deleted or found failed first stays so. That status is then
        returned, and `also` does not run.
        """

        def job(db: Connection) -> str | None:
            _add_events(db, owner, record.id, events)
            query = "SELECT status, event_bytes, last_item FROM responses WHERE id = ?"
            if not (row := db.execute(query, (record.id,)).fetchone()):
                return "cancelled"
            status: str | None = None if row[0] in RUNNING else row[0]
            db.execute("DELETE FROM responses WHERE id = ?", (record.id,))
            _insert(db, owner, record, status, None, row[1])
            if also and not status:
                also(db)
            self._trim(db, sparing=record.id)
            return status

        return await self.database.write(job)

    async def cancel(self, owner: bytes, response_id: str) -> StoredResponse | None:
        """Cancel the response if it is running, and return it."""
        query = """
            UPDATE responses SET status = 'cancelled'
            WHERE id = ? AND owner = ? AND status IN (?, ?) AND lease_until >= ?
        """
        values = response_id, owner, *RUNNING
        await self.database.write(lambda db: db.execute(query, (*values, time.time())).rowcount)
        return await self.response(owner, response_id)

    async def is_running(self, owner: bytes, response_id: str) -> bool:
        """Return whether the response runs in some process. If its lease ran out, it has failed."""

        def read(db: Connection) -> Any:
            return self._find(db, "status, lease_until", owner, response_id)

        def fail(db: Connection) -> bool:
            query = """
                UPDATE responses SET status = 'failed'
                WHERE id = ? AND status IN (?, ?) AND lease_until < ?
            """
            db.execute(query, (response_id, *RUNNING, time.time()))
            return bool((row := read(db)) and row[0] in RUNNING)

        if not ((row := await self.database.read(read)) and row[0] in RUNNING):
            return False
        # The failure is written down, so that a process that only stalled cannot take it back.
        return bool(row[1] >= time.time()) or await self.database.write(fail)

    async def response(self, owner: bytes, response_id: str) -> StoredResponse | None:
        def job(db: Connection) -> StoredResponse | None:
            if not (row := self._find(db, "json, chunks, status, event_bytes", owner, response_id)):
                return None
            return StoredResponse(read_chunks(db, *row[:2]), row[2], row[3] is not None)

        await self.is_running(owner, response_id)  # This marks one whose process has died.
        return await self.database.read(job)

    async def events(self, owner: bytes, response_id: str, start: int) -> bytes:
        """Return some of a background response's stream, from where an earlier call ended."""
        query = """
            SELECT chunks FROM response_events WHERE response = ? AND owner = ? AND stop > ?
            ORDER BY stop LIMIT ?
        """

        def job(db: Connection) -> bytes:
            rows = db.execute(query, (response_id, owner, start, _PIECES_AT_ONCE)).fetchall()
            return b"".join(read_chunks(db, b"", chunks) for [chunks] in rows)

        return await self.database.read(job)

    async def conversation(
        self, owner: bytes, response_id: str, *, with_output: bool
    ) -> list[StoredItem] | None:
        def job(db: Connection) -> list[StoredItem] | None:
            last = "last_item" if with_output else "last_input"
            if not (row := self._find(db, f"{last}, status, lease_until", owner, response_id)):
                return None
            if with_output and row[1] in RUNNING and row[2] >= time.time():
                reason = "it is still running. Wait until it has ended, or cancel it."
                raise RequestError("previous_response_id", reason)
            rows = db.execute(_CONVERSATION, row[:1])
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

    def _trim(self, db: Connection, sparing: str = "", refusing: bytes | None = None) -> None:
        """Evict responses that have ended. Raise if `refusing` would then still use the most."""
        self._expire(db)
        while db.execute(_BYTES_IN_USE).fetchone()[0] > self.max_bytes:
            owners = [owner for [owner] in db.execute(_LARGEST_OWNERS)]
            oldest = owners and db.execute(_OLDEST, (owners[0], sparing, time.time())).fetchone()
            if oldest:
                _remove(db, *oldest)
            elif len(owners) > 1 and owners[0] == refusing:
                raise NoRoomError
            else:
                return


def _insert(
    db: Connection,
    owner: bytes,
    record: Record,
    status: str | None = None,
    lease_until: float | None = None,
    event_bytes: int | None = None,
) -> None:
    last_input, digest = _extend(db, owner, None, owner, record.input)
    last_item, _ = _extend(db, owner, last_input, digest, record.output)
    row = record.id, owner, time.time(), last_input, last_item, b"", write_chunks(db, record.json)
    db.execute(_INSERT, (*row, status, lease_until, event_bytes))


def _add_events(db: Connection, owner: bytes, response_id: str, events: Events) -> None:
    """Store the events that are new. A write whose caller stopped waiting may have stored some."""
    query = "SELECT event_bytes FROM responses WHERE id = ?"
    row = events.data and db.execute(query, (response_id,)).fetchone()
    if row and (data := events.data[row[0] - events.start :]):
        stop = row[0] + len(data)
        values = response_id, stop, owner, write_chunks(db, data)
        db.execute("INSERT INTO response_events VALUES (?, ?, ?, ?)", values)
        db.execute("UPDATE responses SET event_bytes = ? WHERE id = ?", (stop, response_id))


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
    db.execute("DELETE FROM response_events WHERE response = ?", (response_id,))
    while item is not None:
        [parent] = db.execute("SELECT parent FROM items WHERE number = ?", (item,)).fetchone()
        item = parent if db.execute(_DROP_UNUSED_ITEM, (item,)).rowcount else None
