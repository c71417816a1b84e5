"""The file's format. Its version is the number of migrations that it has had."""

import hashlib
import secrets
import sqlite3
from collections.abc import Mapping

# A released step never changes. A new format is one more step at the end.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        # Conversations form a tree, in which those that begin alike share their first items.
        """CREATE TABLE items (
            number INTEGER PRIMARY KEY,
            parent INTEGER,
            digest BLOB NOT NULL UNIQUE, -- Of the owner, this item and all before it.
            owner BLOB NOT NULL,
            id TEXT UNIQUE, -- Null if the caller chose the item's id.
            json BLOB NOT NULL
        )""",
        "CREATE INDEX items_by_parent ON items (parent)",
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            owner BLOB NOT NULL,
            stored_at REAL NOT NULL,
            last_input INTEGER,
            last_item INTEGER,
            json BLOB NOT NULL
        )""",
        "CREATE INDEX responses_by_age ON responses (stored_at)",
        "CREATE INDEX responses_by_last_item ON responses (last_item)",
    ),
    (
        # A file's content is in the folder `files`, under its id.
        """CREATE TABLE files (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            owner BLOB NOT NULL,
            expires_at REAL NOT NULL,
            json TEXT NOT NULL
        )""",
        # The results so far of one that has not ended are in the folder `batches`.
        """CREATE TABLE batches (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            owner BLOB NOT NULL,
            expires_at REAL, -- Null until it has ended.
            json TEXT NOT NULL
        )""",
        "CREATE INDEX batches_by_expiry ON batches (expires_at)",
    ),
)
VERSION = len(MIGRATIONS)


def migrate(connection: sqlite3.Connection) -> None:
    """Inside a transaction, so that of several processes only one does it."""
    [version] = connection.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise sqlite3.DatabaseError(
            f"a later endturn wrote it, in format {version}, and this one reads up to {VERSION}"
        )
    for step in MIGRATIONS[version:]:
        for statement in step:
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {VERSION}")


def item_digest(before: bytes, json: bytes) -> bytes:
    """Gives an item's digest from its parent's, or from its owner if it has no parent."""
    return hashlib.sha256(before + json).digest()


def change_owners(db: sqlite3.Connection, owners: Mapping[bytes, bytes]) -> None:
    """Gives all that each old owner has to its new owner."""
    for old, new in owners.items():
        # An item's number is higher than its parent's, so parents come first.
        query = "SELECT number FROM items WHERE owner = ? ORDER BY number"
        for [number] in db.execute(query, (old,)).fetchall():
            _move_item(db, number, new)
        for table in ("responses", "files", "batches"):
            db.execute(f"UPDATE {table} SET owner = ? WHERE owner = ?", (new, old))


def _move_item(db: sqlite3.Connection, number: int, owner: bytes) -> None:
    query = """
        SELECT coalesce((SELECT digest FROM items WHERE number = item.parent), ?), json
        FROM items AS item WHERE number = ?
    """
    digest = item_digest(*db.execute(query, (owner, number)).fetchone())
    if db.execute("SELECT 1 FROM items WHERE digest = ?", (digest,)).fetchone():
        # The new owner has the same item already. This copy stays, but nothing new will share it.
        digest = secrets.token_bytes(len(digest))
    db.execute("UPDATE items SET owner = ?, digest = ? WHERE number = ?", (owner, digest, number))
