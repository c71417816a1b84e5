"""The file's format. Its version is the number of migrations that it has had."""

import sqlite3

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
