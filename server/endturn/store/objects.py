"""A table of JSON objects, each visible only to its owner and only until it expires."""

import json
import time
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, Literal

from endturn.store.database import Database

Object = dict[str, Any]

_VISIBLE = "owner = :owner AND coalesce(expires_at > :now, 1)"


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
        later, direction = (">", "ASC") if order == "asc" else ("<", "DESC")
        query = f"""
            SELECT json FROM {self.name} WHERE {_VISIBLE}
            AND coalesce(number {later} (SELECT number FROM {self.name} WHERE id = :after), 1)
            AND (:purpose IS NULL OR json_extract(json, '$.purpose') = :purpose)
            ORDER BY number {direction} LIMIT :count
        """
        values = {"owner": owner, "after": after, "purpose": purpose, "count": count}

        def job(db: Connection) -> list[Object] | None:
            if after and not self.find(db, owner, after):
                return None
            return [json.loads(text) for [text] in db.execute(query, values | {"now": time.time()})]

        return await self.database.read(job)

    def find(self, db: Connection, owner: bytes, object_id: str) -> Object | None:
        """Like `get`, but inside the caller's transaction."""
        query = f"SELECT json FROM {self.name} WHERE id = :id AND {_VISIBLE}"
        row = db.execute(query, {"id": object_id, "owner": owner, "now": time.time()}).fetchone()
        return json.loads(row[0]) if row else None

    def put(self, db: Connection, owner: bytes, item: Object, expires_at: float | None) -> None:
        query = f"""
            INSERT INTO {self.name} VALUES (NULL, ?1, ?2, ?3, ?4)
            ON CONFLICT (id) DO UPDATE SET expires_at = ?3, json = ?4
        """
        db.execute(query, (item["id"], owner, expires_at, json.dumps(item)))
