"""Transfer what one owner has stored to another."""

import hashlib
import secrets
from collections.abc import Mapping

import sqlalchemy as sa

from endturn.store.tables import items, metadata
from endturn.store.texts import read_text


def item_digest(before: bytes, json: bytes) -> bytes:
    """Return an item's digest. `before` is its parent's digest, or its owner if it has none."""
    return hashlib.sha256(before + json).digest()


def change_owners(db: sa.Connection, owners: Mapping[bytes, bytes]) -> None:
    """Transfer everything that each old owner has to its new owner."""
    for old, new in owners.items():
        # An item's number is higher than its parent's, so parents come first.
        query = sa.select(items.c.number).where(items.c.owner == old).order_by(items.c.number)
        for number in db.scalars(query).all():
            _move_item(db, number, new)
        for table in metadata.tables.values():
            if "owner" in table.c and table is not items and not table.info.get("derived"):
                db.execute(table.update().where(table.c.owner == old).values(owner=new))


def _move_item(db: sa.Connection, number: int, owner: bytes) -> None:
    item = db.execute(sa.select(items).where(items.c.number == number)).one()
    before = db.scalar(sa.select(items.c.digest).where(items.c.number == item.parent))
    digest = item_digest(before or owner, item.json or read_text(db, item.chunks))
    if db.scalar(sa.select(sa.exists().where(items.c.digest == digest))):
        # The new owner has the same item already. This copy stays, but nothing new will share it.
        digest = secrets.token_bytes(len(digest))
    db.execute(items.update().where(items.c.number == number).values(owner=owner, digest=digest))
