"""The file's format. Its version is the number of migrations that it has had."""

import hashlib
import secrets
import sqlite3
from collections.abc import Mapping

from endturn.store.chunks import CHUNK_BYTES, read_chunks

# A row's other columns and its index entries take about 200 bytes.
_TEXT_ROW_BYTES = "length({row}.json) + 512 * json_array_length({row}.chunks) + 200"


def _keep_in_chunks(table: str) -> tuple[str, ...]:
    """Gives the statements that let a table keep its text in chunks. They are part of format 3."""
    return (
        f"ALTER TABLE {table} ADD COLUMN chunks TEXT NOT NULL DEFAULT '[]'",
        f"""CREATE TRIGGER free_chunks_of_{table} AFTER DELETE ON {table} BEGIN
            UPDATE chunks SET data = zeroblob({CHUNK_BYTES})
            WHERE number IN (SELECT value FROM json_each(old.chunks));
            INSERT INTO free_chunks (number) SELECT value FROM json_each(old.chunks);
        END""",
    )


def _count_usage(kind: str, table: str, size: str) -> tuple[str, ...]:
    """Gives the statements that keep a table's rows counted in `usage`. They are part of format 3.

    `size` is the SQL for a row's bytes, with `{row}` for the row.
    """

    def add(row: str, sign: str = "+", source: str = "") -> str:
        return f"""
            INSERT INTO usage SELECT '{kind}', {row}.owner, {sign}({size.format(row=row)}) {source}
            WHERE true ON CONFLICT (kind, owner) DO UPDATE SET bytes = bytes + excluded.bytes;
        """

    changes = {"INSERT": add("new"), "DELETE": add("old", "-")}
    changes["UPDATE"] = changes["DELETE"] + changes["INSERT"]
    triggers = (
        f"CREATE TRIGGER {kind}_on_{event}_{table} AFTER {event} ON {table} BEGIN {change} END"
        for event, change in changes.items()
    )
    return add(table, source=f"FROM {table}"), *triggers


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
    (
        "CREATE TABLE chunks (number INTEGER PRIMARY KEY, data BLOB NOT NULL)",
        # This is a stack, so its highest position is also its size.
        "CREATE TABLE free_chunks (position INTEGER PRIMARY KEY, number INTEGER NOT NULL)",
        *_keep_in_chunks("responses"),
        *_keep_in_chunks("items"),
        # Triggers keep each owner's totals, so that no write has to add up the rows.
        """CREATE TABLE usage (
            kind TEXT NOT NULL,
            owner BLOB NOT NULL,
            bytes INTEGER NOT NULL,
            PRIMARY KEY (kind, owner)
        ) WITHOUT ROWID""",
        *_count_usage("responses", "responses", _TEXT_ROW_BYTES),
        *_count_usage("responses", "items", _TEXT_ROW_BYTES),
        # Even an empty file takes about a block of the disk. A row takes up to twice its length,
        # because pages are seldom full.
        *_count_usage("files", "files", "max(json_extract({row}.json, '$.bytes'), 4096)"),
        *_count_usage("files", "batches", "2 * length({row}.json)"),
        # This is the part of the SQLite file that does not count towards the bound on responses.
        *_count_usage("rows", "files", "2 * length({row}.json)"),
        *_count_usage("rows", "batches", "2 * length({row}.json)"),
        "CREATE INDEX responses_by_owner ON responses (owner, stored_at)",
        "CREATE INDEX files_by_expiry ON files (expires_at)",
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
        SELECT coalesce((SELECT digest FROM items WHERE number = item.parent), ?), json, chunks
        FROM items AS item WHERE number = ?
    """
    before, *text = db.execute(query, (owner, number)).fetchone()
    digest = item_digest(before, read_chunks(db, *text))
    if db.execute("SELECT 1 FROM items WHERE digest = ?", (digest,)).fetchone():
        # The new owner has the same item already. This copy stays, but nothing new will share it.
        digest = secrets.token_bytes(len(digest))
    db.execute("UPDATE items SET owner = ?, digest = ? WHERE number = ?", (owner, digest, number))
