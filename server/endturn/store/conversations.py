"""Stored conversations: lists of items that their owner and its responses add to.

Nothing here is deleted to make room, so conversations share the size limit of files and batches,
past which a write is refused. A conversation expires whole, once it has not been written to for
the store's age limit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.core.errors import NotFoundError, shorten
from endturn.store.database import REMOVALS_PER_WRITE, Database, now
from endturn.store.files import FileStore
from endturn.store.tables import conversation_items, conversations
from endturn.store.texts import in_slices, read_text, read_up_to, write_text, write_texts

_ITEM = conversation_items.c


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
            db.execute(conversations.delete().where(conversations.c.id == conversation_id))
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
        is_own = _ITEM.conversation == conversation_id
        last = db.scalar(sa.select(sa.func.max(_ITEM.position)).where(is_own)) or 0
        taken: set[str] = set()
        for ids in in_slices([item.own_id for item in items if item.own_id]):
            taken.update(db.scalars(sa.select(_ITEM.id).where(is_own, _ITEM.id.in_(ids))))
        added = []
        for item_id, json, own_id in items:
            added.append(
                ConversationItem(own_id if own_id and own_id not in taken else item_id, json)
            )
            taken.add(added[-1].id)
        texts = write_texts(db, [item.json for item in added])
        common = {"conversation": conversation_id, "owner": owner}
        if rows := [
            common | {"position": position, "id": item.id, "chunks": text}
            for position, (item, text) in enumerate(zip(added, texts, strict=True), last + 1)
        ]:
            db.execute(conversation_items.insert(), rows)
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

        def job(db: Connection) -> Page:
            self._find(db, owner, conversation_id, param)
            place = _ITEM.position
            query = sa.select(_ITEM.id, _ITEM.chunks).where(_ITEM.conversation == conversation_id)
            if after:
                start, _ = _find_item(db, conversation_id, after, "after")
                query = query.where(place > start if order == "asc" else place < start)
            query = query.order_by(place if order == "asc" else place.desc()).limit(count + 1)
            rows = db.execute(query).all()
            texts = read_up_to(db, [row.chunks for row in rows[:count]], max_bytes)
            found = list(map(ConversationItem, (row.id for row in rows), texts))
            return Page(found, len(rows) > len(found))

        return await self.database.read(job)

    async def item(self, owner: bytes, conversation_id: str, item_id: str) -> ConversationItem:
        def job(db: Connection) -> ConversationItem:
            self._find(db, owner, conversation_id)
            _, chunks = _find_item(db, conversation_id, item_id, "item_id")
            return ConversationItem(item_id, read_text(db, chunks))

        return await self.database.read(job)

    async def delete_item(self, owner: bytes, conversation_id: str, item_id: str) -> bytes:
        """Delete an item, and return the conversation's own object."""

        def job(db: Connection) -> bytes:
            json = self._find(db, owner, conversation_id)
            position, _ = _find_item(db, conversation_id, item_id, "item_id")
            place = _ITEM.conversation == conversation_id, _ITEM.position == position
            db.execute(conversation_items.delete().where(*place))
            _touch(db, owner, conversation_id)
            return json

        return await self.database.write(job)

    async def trim(self) -> None:
        """Remove the conversations that have expired."""
        await self.database.write_in_steps(self._expire)

    def _find(
        self, db: Connection, owner: bytes, conversation_id: str, param: str = "conversation_id"
    ) -> bytes:
        row = conversations.c
        is_visible = row.owner == owner, row.written_at > now(db) - self.max_age
        chunks = db.scalar(sa.select(row.chunks).where(row.id == conversation_id, *is_visible))
        if chunks is None:
            reason = (
                f"'{shorten(conversation_id)}' is not stored. It has expired or was deleted, or it "
                "was made with another API key or by another server."
            )
            raise NotFoundError(param, reason, code="conversation_not_found")
        return read_text(db, chunks)

    def _check_room(self, db: Connection, owner: bytes, param: str, size: int) -> None:
        self.files.check_room(db, owner, param, max(size, 1))

    def _expire(self, db: Connection) -> bool:
        """Remove some expired conversations, and return whether there were any."""
        has_expired = conversations.c.written_at <= now(db) - self.max_age
        query = sa.select(conversations.c.id).where(has_expired).limit(REMOVALS_PER_WRITE)
        for conversation_id in (expired := db.scalars(query).all()):
            _remove(db, conversation_id)
        return bool(expired)


def _size(items: Sequence[NewItem]) -> int:
    return sum(len(item.json) for item in items)


def _insert(db: Connection, owner: bytes, conversation_id: str, json: bytes) -> None:
    row = {"id": conversation_id, "owner": owner, "written_at": now(db)}
    db.execute(conversations.insert(), row | {"chunks": write_text(db, json)})


def _touch(db: Connection, owner: bytes, conversation_id: str) -> bool:
    is_own = conversations.c.id == conversation_id, conversations.c.owner == owner
    return db.execute(conversations.update().where(*is_own), {"written_at": now(db)}).rowcount > 0


def _find_item(db: Connection, conversation_id: str, item_id: str, param: str) -> tuple[int, str]:
    """Return an item's position and chunks."""
    query = sa.select(_ITEM.position, _ITEM.chunks).where(_ITEM.conversation == conversation_id)
    if not (row := db.execute(query.where(_ITEM.id == item_id)).first()):
        reason = f"the conversation has no item '{shorten(item_id)}'."
        raise NotFoundError(param, reason, code="item_not_found")
    return row.position, row.chunks


def _remove(db: Connection, conversation_id: str) -> None:
    db.execute(conversation_items.delete().where(_ITEM.conversation == conversation_id))
    db.execute(conversations.delete().where(conversations.c.id == conversation_id))
