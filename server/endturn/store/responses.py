"""Stored responses, each with the conversation that led to it.

A conversation takes space only for its new items, whether the caller names an earlier response or
sends everything again. An item stays while any response uses it, so a conversation outlives its
first responses.

When the store is full, the owner that uses the most space loses its oldest response. So a lone
owner can use the whole store, and no owner loses anything to one that uses more.

A background response is stored from its start. The process that runs it renews a lease in its row,
and learns there that it was cancelled. Whoever finds the lease run out marks it as failed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.core.errors import RequestError
from endturn.store.database import REMOVALS_PER_WRITE, Database, now
from endturn.store.owners import item_digest
from endturn.store.tables import items, response_events, responses, usage
from endturn.store.texts import in_slices, read_text, read_texts, write_text, write_texts

RUNNING = ("queued", "in_progress")
# This is far longer than a write waits for the store's lock.
_LEASE_SECONDS = 30
_PIECES_AT_ONCE = 16

# The statements of a plain request are built once, because building one costs more than running it.
_ADD_RESPONSE, _ADD_ITEMS = responses.insert(), items.insert()
_FIND = sa.select(responses).where(
    responses.c.id == sa.bindparam("id"),
    responses.c.owner == sa.bindparam("owner"),
    responses.c.stored_at > sa.bindparam("since"),
)
_KNOWN_ITEMS = sa.select(items.c.digest, items.c.number).where(
    items.c.digest.in_(sa.bindparam("digests", expanding=True))
)
_LAST_ITEM = sa.select(sa.func.coalesce(sa.func.max(items.c.number), 0))
_EXPIRED = (
    sa.select(responses.c.id, responses.c.last_item)
    .where(responses.c.stored_at <= sa.bindparam("since"))
    .limit(REMOVALS_PER_WRITE)
)
_USAGE = sa.select(usage.c.bytes, usage.c.owner).where(usage.c.kind == "responses")
_OLDEST = sa.text("""
    SELECT id, last_item FROM responses
    WHERE owner = :owner AND id != :sparing AND coalesce(lease_until, 0) < :now
    ORDER BY stored_at LIMIT 1
""")
_REMOVE = responses.delete().where(responses.c.id == sa.bindparam("id"))
_REMOVE_EVENTS = response_events.delete().where(response_events.c.response == sa.bindparam("id"))
_CONVERSATION = sa.text("""
    WITH RECURSIVE path AS (
        SELECT parent, id, json, chunks, 0 AS depth FROM items WHERE number = :last
        UNION ALL
        SELECT items.parent, items.id, items.json, items.chunks, depth + 1
        FROM path JOIN items ON items.number = path.parent
    )
    SELECT id, json, chunks FROM path ORDER BY depth DESC
""").columns(items.c.id, items.c.json, items.c.chunks)
# This walks up from an item, for as long as no response and no other branch uses the next one.
_UNUSED_ITEMS = sa.text("""
    WITH RECURSIVE path(number, parent) AS (
        SELECT CAST(0 AS BIGINT), CAST(:last AS BIGINT)
        UNION ALL
        SELECT items.number, items.parent FROM path JOIN items ON items.number = path.parent
        WHERE (SELECT 1 FROM responses WHERE last_item = items.number LIMIT 1) IS NULL AND (
            SELECT 1 FROM items AS child
            WHERE child.parent = items.number AND child.number != path.number LIMIT 1
        ) IS NULL
    )
    SELECT number FROM path WHERE number != 0
""")
_REMOVE_ITEMS = items.delete().where(items.c.number.in_(sa.bindparam("numbers", expanding=True)))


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
            self._make_room(db, sparing=record.id, refusing=owner)

        await self.database.write(job)

    async def begin(self, owner: bytes, record: Record, *, has_events: bool) -> None:
        """Like `add`, for a background response. Call `renew` regularly, and then `finish`."""

        def job(db: Connection) -> None:
            lease_until = now(db) + _LEASE_SECONDS
            _insert(db, owner, record, "queued", lease_until, 0 if has_events else None)
            self._make_room(db, refusing=owner)

        await self.database.write(job)

    async def renew(self, owner: bytes, response_id: str, events: Events) -> bool:
        """Renew the lease and add the events. Return False if the response should stop."""

        def job(db: Connection) -> bool:
            _add_events(db, owner, response_id, events)
            times = {"stored_at": now(db), "lease_until": now(db) + _LEASE_SECONDS}
            return db.execute(_set_status(response_id, "in_progress"), times).rowcount > 0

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
        returned, and `also` does not run. Nor does it when this repeats a call that was committed.
        """

        def job(db: Connection) -> str | None:
            _add_events(db, owner, record.id, events)
            query = _REMOVE.returning(responses.c.status, responses.c.event_bytes)
            if not (row := db.execute(query, {"id": record.id}).first()):
                return "cancelled"
            status: str | None = None if row.status in RUNNING else row.status
            _insert(db, owner, record, status, None, row.event_bytes)
            if also and row.status in RUNNING:
                also(db)
            self._make_room(db, sparing=record.id)
            return status

        return await self.database.write(job)

    async def cancel(self, owner: bytes, response_id: str) -> StoredResponse | None:
        """Cancel the response if it is running, and return it."""

        def job(db: Connection) -> None:
            is_live = responses.c.owner == owner, responses.c.lease_until >= self._lease_clock(db)
            db.execute(_set_status(response_id, "cancelled").where(*is_live))

        await self.database.write(job)
        return await self.response(owner, response_id)

    async def is_running(self, owner: bytes, response_id: str) -> bool:
        """Return whether the response runs in some process. If its lease ran out, it has failed."""

        def read(db: Connection) -> bool | None:
            row = self._find(db, owner, response_id)
            return None if self._has_lapsed(db, row) else bool(row and row.status in RUNNING)

        def fail(db: Connection) -> bool:
            db.execute(_set_status(response_id, "failed").where(responses.c.lease_until < now(db)))
            return bool((row := self._find(db, owner, response_id)) and row.status in RUNNING)

        is_running = await self.database.read(read)
        # The failure is written down, so that a process that only stalled cannot take it back.
        return await self.database.write(fail) if is_running is None else is_running

    async def response(self, owner: bytes, response_id: str) -> StoredResponse | None:
        def job(db: Connection) -> tuple[StoredResponse | None, bool]:
            if not (row := self._find(db, owner, response_id)):
                return None, False
            [json] = _texts(db, [row])
            stored = StoredResponse(json, row.status, row.event_bytes is not None)
            return stored, self._has_lapsed(db, row)

        stored, has_lapsed = await self.database.read(job)
        if has_lapsed:
            await self.is_running(owner, response_id)  # This marks one whose process has died.
            stored, _ = await self.database.read(job)
        return stored

    async def events(self, owner: bytes, response_id: str, start: int) -> bytes:
        """Return some of a background response's stream, from where an earlier call ended."""
        row = response_events.c

        def job(db: Connection) -> bytes:
            query = sa.select(row.chunks).order_by(row.stop).limit(_PIECES_AT_ONCE)
            query = query.where(row.response == response_id, row.owner == owner, row.stop > start)
            return b"".join(read_texts(db, db.scalars(query).all()))

        return await self.database.read(job)

    async def conversation(
        self, owner: bytes, response_id: str, *, with_output: bool
    ) -> list[StoredItem] | None:
        def job(db: Connection) -> list[StoredItem] | None:
            if not (row := self._find(db, owner, response_id)):
                return None
            if with_output and row.status in RUNNING and not self._has_lapsed(db, row):
                reason = "it is still running. Wait until it has ended, or cancel it."
                raise RequestError("previous_response_id", reason)
            last = row.last_item if with_output else row.last_input
            rows = db.execute(_CONVERSATION, {"last": last}).all()
            return list(map(StoredItem, (each.id for each in rows), _texts(db, rows)))

        return await self.database.read(job)

    async def items(self, owner: bytes, ids: Sequence[str], max_bytes: int) -> list[bytes | None]:
        """Look up items by id. Stop after the one that takes their total size past `max_bytes`."""

        def job(db: Connection) -> list[bytes | None]:
            query = sa.select(items.c.id, items.c.json, items.c.chunks).where(
                items.c.owner == owner
            )
            rows = {
                row.id: row
                for some in in_slices(ids)
                for row in db.execute(query.where(items.c.id.in_(some)))
            }
            found: list[bytes | None] = []
            size = 0
            for row in map(rows.get, ids):
                json = (row.json or read_text(db, row.chunks)) if row else None
                found.append(json)
                if (size := size + len(json or b"")) > max_bytes:
                    break
            return found

        # Items have no timestamp, so they expire only with their responses.
        await self.database.write_in_steps(self._expire)
        return await self.database.read(job)

    async def delete(self, owner: bytes, response_id: str) -> bool:
        def job(db: Connection) -> bool:
            if row := self._find(db, owner, response_id):
                _remove(db, response_id, row.last_item)
            return bool(row)

        return await self.database.write(job)

    async def trim(self) -> None:
        """Remove responses that are past the age limit or the size limit."""
        await self.database.write_in_steps(self._expire)
        await self.database.write_in_steps(
            lambda db: all(self._evict(db) for _ in range(REMOVALS_PER_WRITE))
        )

    def _find(self, db: Connection, owner: bytes, response_id: str) -> Any:
        values = {"id": response_id, "owner": owner, "since": now(db) - self.max_age}
        return db.execute(_FIND, values).first()

    def _has_lapsed(self, db: Connection, row: Any) -> bool:
        return bool(row and row.status in RUNNING and row.lease_until < self._lease_clock(db))

    def _lease_clock(self, db: Connection) -> float:
        """Return the time before which a lease must have ended to count as lost.

        Nobody could renew a lease during an outage, so none is lost until its holder has had time.
        """
        is_settled = self.database.seconds_since_outage > _LEASE_SECONDS
        return now(db) if is_settled else 1  # A response with no lease counts as 0.

    def _expire(self, db: Connection) -> bool:
        """Remove some expired responses, and return whether there were any."""
        rows = db.execute(_EXPIRED, {"since": now(db) - self.max_age}).all()
        for row in rows:
            _remove(db, *row)
        return bool(rows)

    def _make_room(self, db: Connection, sparing: str = "", refusing: bytes | None = None) -> None:
        while self._evict(db, sparing, refusing):
            pass

    def _evict(self, db: Connection, sparing: str = "", refusing: bytes | None = None) -> bool:
        """If the store is too full, remove what has expired, or else one response that has ended.

        Return whether anything was removed. Raise if nothing can be, and `refusing` uses the most.
        """
        used = {owner: size for size, owner in db.execute(_USAGE).all() if size > 0}
        if sum(used.values()) <= self.max_bytes:
            return False
        if self._expire(db):
            return True
        largest = max(used, key=used.__getitem__)
        values = {"owner": largest, "sparing": sparing, "now": self._lease_clock(db)}
        if oldest := db.execute(_OLDEST, values).first():
            _remove(db, *oldest)
        elif len(used) > 1 and largest == refusing:
            raise NoRoomError
        return bool(oldest)


def _set_status(response_id: str, status: str) -> sa.Update:
    """Return the statement that gives a response this status, unless it has ended."""
    is_running = responses.c.id == response_id, responses.c.status.in_(RUNNING)
    return responses.update().where(*is_running).values(status=status)


def _texts(db: Connection, rows: Sequence[Any]) -> list[bytes]:
    """Return the rows' texts. Rows from before format 3 have theirs in the `json` column."""
    texts = read_texts(db, [row.chunks for row in rows])
    return [text or row.json for row, text in zip(rows, texts, strict=True)]


def _insert(
    db: Connection,
    owner: bytes,
    record: Record,
    status: str | None = None,
    lease_until: float | None = None,
    event_bytes: int | None = None,
) -> None:
    """Store the response, and those of its items that no earlier conversation has."""
    every = [*record.input, *record.output]
    digests = list(accumulate((item.json for item in every), item_digest, initial=owner))[1:]
    numbers = _known_items(db, digests, len(record.input))
    known = len(numbers) - 1
    new = every[known:]
    *texts, own_text = write_texts(db, [*(item.json for item in new), record.json])
    if new:
        first = db.execute(_LAST_ITEM).scalar_one() + 1
        numbers += range(first, first + len(new))
        rows = [
            {"number": numbers[i + 1], "parent": numbers[i], "digest": digests[i], "id": item.id}
            | {"owner": owner, "json": b"", "chunks": text}
            for i, (item, text) in enumerate(zip(new, texts, strict=True), known)
        ]
        db.execute(_ADD_ITEMS, rows)
    row = {"id": record.id, "owner": owner, "stored_at": now(db), "json": b"", "chunks": own_text}
    ends = {"last_input": numbers[len(record.input)], "last_item": numbers[-1]}
    background = {"status": status, "lease_until": lease_until, "event_bytes": event_bytes}
    db.execute(_ADD_RESPONSE, row | ends | background)


def _known_items(db: Connection, digests: list[bytes], inputs: int) -> list[int | None]:
    """Return a list whose entry `n` is the number of item `n`, counted from 1.

    It ends with the last item that is stored. Only that entry and the last input's are certain.
    """
    found: dict[bytes, int] = {}
    # What is new is mostly at the end, so the search starts there, in steps that grow.
    end, step = len(digests), len(digests) - inputs + 8
    while end > 0 and not (found and end < inputs):
        some = digests[max(end - min(step, 500), 0) : end]
        found.update(db.execute(_KNOWN_ITEMS, {"digests": some}).all())
        end, step = end - len(some), step * 4
    numbers = [None, *map(found.get, digests)]
    if inputs and numbers[inputs] is None:
        del numbers[inputs:]
    while len(numbers) > 1 and numbers[-1] is None:
        numbers.pop()
    return numbers


def _add_events(db: Connection, owner: bytes, response_id: str, events: Events) -> None:
    """Store the events that are new. A write whose caller stopped waiting may have stored some."""
    if not events.data:
        return
    is_own = responses.c.id == response_id
    stored = db.scalar(sa.select(responses.c.event_bytes).where(is_own))
    if stored is not None and (data := events.data[stored - events.start :]):
        stop = stored + len(data)
        row = {"response": response_id, "stop": stop, "owner": owner}
        db.execute(response_events.insert(), row | {"chunks": write_text(db, data)})
        db.execute(responses.update().where(is_own), {"event_bytes": stop})


def _remove(db: Connection, response_id: str, last_item: int | None) -> None:
    """Delete a response, and each item of its conversation that nothing else uses."""
    db.execute(_REMOVE, {"id": response_id})
    db.execute(_REMOVE_EVENTS, {"id": response_id})
    for numbers in in_slices(db.scalars(_UNUSED_ITEMS, {"last": last_item}).all()):
        db.execute(_REMOVE_ITEMS, {"numbers": numbers})
