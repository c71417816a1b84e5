"""Stored conversations: lists of items that their owner and its responses add to.

Nothing here is deleted to make room, so conversations share the size limit of files and batches,
past which a write is refused. A conversation expires whole, once it has not been written to for
the store's age limit.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import NamedTuple

from endturn.core.errors import NotFoundError, shorten
from endturn.store.database import Database
from endturn.store.files import FileStore
from endturn.store.schema import read_chunks, write_chunks

_ITEM = "FROM conversation_items WHERE conversation = ? AND id = ?"


class ConversationItem(NamedTuple):
    id: str
    json: bytes


class NewItem(NamedTuple):
    id: str
    json: bytes
    own_id: str | None = None
    """The id that the item came with. It takes the place of `id`, unless another item has it."""


class Page(NamedTuple):
    items: list[ConversationItem]
    has_more: bool


@dataclass(frozen=True, slots=True)
class ConversationStore:
    """Stores conversations. Each method raises a 404 for one that is missing or another owner's."""

    database: Database
    files: FileStore
    max_age: float

    async def create(
        self, owner: bytes, conversation_id: str, json: bytes, items: Sequence[NewItem]
    ) -> None:
        def job(db: Connection) -> None:
            self._check_room(db, owner, "items", len(json) + _size(items))
            _insert(db, owner, conversation_id, json)
            self.append(db, owner, conversation_id, items)

        await self.database.write(job)

    async def get(self, owner: bytes, conversation_id: str) -> bytes:
        return await self.database.read(lambda db: self._find(db, owner, conversation_id))

    async def replace(self, owner: bytes, conversation_id: str, json: bytes) -> None:
        """Replace the conversation's own object, and keep its items."""

        def job(db: Connection) -> None:
            if (growth := len(json) - len(self._find(db, owner, conversation_id))) > 0:
                self._check_room(db, owner, "metadata", growth)
            # Only deleting a row frees its chunks.
            db.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))
            _insert(db, owner, conversation_id, json)

        await self.database.write(job)

    async def delete(self, owner: bytes, conversation_id: str) -> None:
        def job(db: Connection) -> None:
            self._find(db, owner, conversation_id)
            _remove(db, conversation_id)

        await self.database.write(job)

    async def add_items(
        self, owner: bytes, conversation_id: str, items: Sequence[NewItem]
    ) -> list[ConversationItem]:
        """Add all of the items, or none if there is no room."""

        def job(db: Connection) -> list[ConversationItem]:
            self._check_room(db, owner, "items", _size(items))
            self._find(db, owner, conversation_id)
            return self.append(db, owner, conversation_id, items)

        return await self.database.write(job)

    async def admit(self, owner: bytes, conversation_id: str, size: int) -> None:
        """Refuse a response whose input has no room. Otherwise put off the expiry."""

        def job(db: Connection) -> None:
            self._check_room(db, owner, "conversation", size)
            self._find(db, owner, conversation_id, "conversation")
            _touch(db, owner, conversation_id)

        await self.database.write(job)

    def append(
        self, db: Connection, owner: bytes, conversation_id: str, items: Sequence[NewItem]
    ) -> list[ConversationItem]:
        """Add items whatever the room, inside the caller's transaction, and return them.

        Nothing is added to a conversation that has been deleted.
        """
        if not _touch(db, owner, conversation_id):
            return []
        query = "SELECT coalesce(max(position), 0) FROM conversation_items WHERE conversation = ?"
        [last] = db.execute(query, (conversation_id,)).fetchone()
        added = []
        for position, (item_id, json, own_id) in enumerate(items, last + 1):
            if own_id and not db.execute(f"SELECT 1 {_ITEM}", (conversation_id, own_id)).fetchone():
                item_id = own_id
            row = conversation_id, position, item_id, owner, write_chunks(db, json)
            db.execute("INSERT INTO conversation_items VALUES (?, ?, ?, ?, ?)", row)
            added.append(ConversationItem(item_id, json))
        return added

    async def items(
        self,
        owner: bytes,
        conversation_id: str,
        count: int,
        max_bytes: int,
        *,
        after: str | None = None,
        order: str = "asc",
        param: str = "conversation_id",
    ) -> Page:
        """List up to `count` items. Stop after the one that takes their size past `max_bytes`."""
        later, direction = (">", "ASC") if order == "asc" else ("<", "DESC")
        query = f"""
            SELECT id, chunks FROM conversation_items WHERE conversation = ?
            {f"AND position {later} ?" if after else ""} ORDER BY position {direction} LIMIT ?
        """

        def job(db: Connection) -> Page:
            self._find(db, owner, conversation_id, param)
            start = [_find_item(db, conversation_id, after, "after")[0]] if after else []
            rows = db.execute(query, (conversation_id, *start, count + 1)).fetchall()
            found, size = [], 0
            for item_id, chunks in rows[:count]:
                found.append(ConversationItem(item_id, read_chunks(db, b"", chunks)))
                if (size := size + len(found[-1].json)) > max_bytes:
                    break
            return Page(found, len(rows) > len(found))

        return await self.database.read(job)

    async def item(self, owner: bytes, conversation_id: str, item_id: str) -> ConversationItem:
        def job(db: Connection) -> ConversationItem:
            self._find(db, owner, conversation_id)
            _, chunks = _find_item(db, conversation_id, item_id, "item_id")
            return ConversationItem(item_id, read_chunks(db, b"", chunks))

        return await self.database.read(job)

    async def delete_item(self, owner: bytes, conversation_id: str, item_id: str) -> bytes:
        """Delete an item, and return the conversation's own object."""

        def job(db: Connection) -> bytes:
            json = self._find(db, owner, conversation_id)
            _find_item(db, conversation_id, item_id, "item_id")
            db.execute(f"DELETE {_ITEM}", (conversation_id, item_id))
            _touch(db, owner, conversation_id)
            return json

        return await self.database.write(job)

    async def trim(self) -> None:
        """Remove the conversations that have expired."""
        await self.database.write(self._expire)

    def _find(
        self, db: Connection, owner: bytes, conversation_id: str, param: str = "conversation_id"
    ) -> bytes:
        query = "SELECT chunks FROM conversations WHERE id = ? AND owner = ? AND written_at > ?"
        row = db.execute(query, (conversation_id, owner, time.time() - self.max_age)).fetchone()
        if not row:
            reason = (
                f"'{shorten(conversation_id)}' is not stored. It has expired or was deleted, or it "
                "was made with another API key or by another server."
            )
            raise NotFoundError(param, reason, code="conversation_not_found")
        return read_chunks(db, b"", *row)

    def _check_room(self, db: Connection, owner: bytes, param: str, size: int) -> None:
        self.files.check_room(db, owner, param, max(size, 1))

    def _expire(self, db: Connection) -> None:
        query = "SELECT id FROM conversations WHERE written_at <= ?"
        for [conversation_id] in db.execute(query, (time.time() - self.max_age,)).fetchall():
            _remove(db, conversation_id)


def _size(items: Sequence[NewItem]) -> int:
    return sum(len(item.json) for item in items)


def _insert(db: Connection, owner: bytes, conversation_id: str, json: bytes) -> None:
    row = conversation_id, owner, time.time(), write_chunks(db, json)
    db.execute("INSERT INTO conversations VALUES (?, ?, ?, ?)", row)


def _touch(db: Connection, owner: bytes, conversation_id: str) -> bool:
    query = "UPDATE conversations SET written_at = ? WHERE id = ? AND owner = ?"
    return db.execute(query, (time.time(), conversation_id, owner)).rowcount > 0


def _find_item(db: Connection, conversation_id: str, item_id: str, param: str) -> tuple[int, str]:
    """Return an item's position and chunks."""
    row = db.execute(f"SELECT position, chunks {_ITEM}", (conversation_id, item_id)).fetchone()
    if not row:
        reason = f"the conversation has no item '{shorten(item_id)}'."
        raise NotFoundError(param, reason, code="item_not_found")
    return row[0], row[1]


def _remove(db: Connection, conversation_id: str) -> None:
    db.execute("DELETE FROM conversation_items WHERE conversation = ?", (conversation_id,))
    db.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))
