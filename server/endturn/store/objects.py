"""A table of JSON objects, each visible only to its owner and only until it expires."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from endturn.store.database import Database, now
from endturn.store.tables import JsonField, metadata

Object = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ObjectTable:
    database: Database
    name: Literal["files", "batches"]

    async def get(self, owner: bytes, object_id: str) -> Object | None:
        return await self.database.read(lambda db: self.find(db, owner, object_id))

    async def page(
        self, owner: bytes, after: str | None, count: int, order: str, purpose: str | None = None
    ) -> list[Object] | None:
        """List the objects that follow the id `after`. Return None if that id is not found."""
        table = metadata.tables[self.name]
        number = table.c.number

        def job(db: sa.Connection) -> list[Object] | None:
            visible = self._visible(db, owner)
            query = sa.select(table.c.json).where(visible).limit(count)
            if after:
                start = db.scalar(sa.select(number).where(visible, table.c.id == after))
                if start is None:
                    return None
                query = query.where(number > start if order == "asc" else number < start)
            if purpose is not None:
                query = query.where(JsonField(table.c.json, "purpose") == purpose)
            query = query.order_by(number if order == "asc" else number.desc())
            return [json.loads(text) for text in db.scalars(query)]

        return await self.database.read(job)

    def find(self, db: sa.Connection, owner: bytes, object_id: str) -> Object | None:
        """Like `get`, but inside the caller's transaction."""
        table = metadata.tables[self.name]
        query = sa.select(table.c.json).where(table.c.id == object_id, self._visible(db, owner))
        text = db.scalar(query)
        return json.loads(text) if text else None

    def put(self, db: sa.Connection, owner: bytes, item: Object, expires_at: float | None) -> None:
        table = metadata.tables[self.name]
        values = {"expires_at": expires_at, "json": json.dumps(item)}
        if not db.execute(table.update().where(table.c.id == item["id"]), values).rowcount:
            db.execute(table.insert(), {"id": item["id"], "owner": owner, **values})

    def _visible(self, db: sa.Connection, owner: bytes) -> sa.ColumnElement[bool]:
        row = metadata.tables[self.name].c
        return (row.owner == owner) & (row.expires_at.is_(None) | (row.expires_at > now(db)))
