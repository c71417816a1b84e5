"""The SQLite file's format: its tables, its migrations, and how text is stored.

The text of responses and items is stored so that deleting it leaves no copy. When SQLite moves a
row between pages, it can leave a copy behind, which `secure_delete` does not clear. So the text is
cut into chunks of one size, whose rows are never deleted or resized and so never move. A trigger
overwrites a deleted text's chunks with zeros and lists them as free.
"""

import hashlib
import secrets
import sqlite3
from collections.abc import Mapping

from pydantic_core import to_json

# Eight chunks fill a page. This is part of the file's format.
_CHUNK_BYTES = 496
# A row's other columns and its index entries take about 200 bytes.
_TEXT_ROW_BYTES = "length({row}.json) + 512 * json_array_length({row}.chunks) + 200"

# The rows of format 4 have no `json` column, and longer index entries.
_CHUNKED_ROW_BYTES = "length({row}.chunks) + 512 * json_array_length({row}.chunks) + 300"

_OWNED_TABLES = (
    *("responses", "response_events", "conversations", "conversation_items"),
    *("files", "batches"),
)

_TAKE_FREE_CHUNKS = """
    DELETE FROM free_chunks WHERE position > (SELECT max(position) FROM free_chunks) - ?
    RETURNING number
"""
_PUT_CHUNK = "INSERT INTO chunks VALUES (?1, ?2) ON CONFLICT (number) DO UPDATE SET data = ?2"
_GET_CHUNKS = "SELECT data FROM json_each(?) JOIN chunks ON number = value ORDER BY key"


def _keep_in_chunks(table: str) -> tuple[str, ...]:
    """Return the statements that let a table keep its text in chunks. They are part of format 3."""
    return (
        f"ALTER TABLE {table} ADD COLUMN chunks TEXT NOT NULL DEFAULT '[]'",
        f"""CREATE TRIGGER free_chunks_of_{table} AFTER DELETE ON {table} BEGIN
            UPDATE chunks SET data = zeroblob({_CHUNK_BYTES})
            WHERE number IN (SELECT value FROM json_each(old.chunks));
            INSERT INTO free_chunks (number) SELECT value FROM json_each(old.chunks);
        END""",
    )


def _add_text_table(table: str, columns: str, *kinds: str) -> tuple[str, ...]:
    """Return the statements for a table whose text counts as `kinds`. They are part of format 4."""
    counting = (each for kind in kinds for each in _count_usage(kind, table, _CHUNKED_ROW_BYTES))
    return f"CREATE TABLE {table} ({columns})", *_keep_in_chunks(table), *counting


def _count_usage(kind: str, table: str, size: str) -> tuple[str, ...]:
    """Return the statements that count a table's rows in `usage`. They are part of format 3.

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


# A file's format version is the number of these steps that it has had. Never change a released
# step: a new format is one more step at the end.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        # Items form a tree, so conversations that begin alike share their first items.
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
        # An unfinished batch's results so far are in the folder `batches`.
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
        # This is the part of the SQLite file that does not count towards the limit on responses.
        *_count_usage("rows", "files", "2 * length({row}.json)"),
        *_count_usage("rows", "batches", "2 * length({row}.json)"),
        "CREATE INDEX responses_by_owner ON responses (owner, stored_at)",
        "CREATE INDEX files_by_expiry ON files (expires_at)",
    ),
    (
        # These three are null except in a background response. `status` overrides the text's.
        "ALTER TABLE responses ADD COLUMN status TEXT",
        "ALTER TABLE responses ADD COLUMN lease_until REAL",
        "ALTER TABLE responses ADD COLUMN event_bytes INTEGER",
        # Each row is a piece of a background response's stream, which ends at byte `stop`.
        *_add_text_table(
            "response_events",
            "response TEXT NOT NULL, stop INTEGER NOT NULL, owner BLOB NOT NULL",
            "responses",
        ),
        "CREATE UNIQUE INDEX events_in_order ON response_events (response, stop)",
        *_add_text_table(
            "conversations",
            "id TEXT PRIMARY KEY, owner BLOB NOT NULL, written_at REAL NOT NULL",
            *("files", "rows"),
        ),
        "CREATE INDEX conversations_by_age ON conversations (written_at)",
        *_add_text_table(
            "conversation_items",
            "conversation TEXT NOT NULL, position INTEGER NOT NULL, id TEXT NOT NULL, "
            "owner BLOB NOT NULL",
            *("files", "rows"),
        ),
        "CREATE UNIQUE INDEX items_in_order ON conversation_items (conversation, position)",
        "CREATE UNIQUE INDEX items_by_id ON conversation_items (conversation, id)",
    ),
)
VERSION = len(MIGRATIONS)


def migrate(connection: sqlite3.Connection) -> None:
    """Upgrade the file to `VERSION`. Call it in a transaction, so that only one process does."""
    [version] = connection.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise sqlite3.DatabaseError(
            f"a later endturn wrote it, in format {version}, and this one reads up to {VERSION}"
        )
    for step in MIGRATIONS[version:]:
        for statement in step:
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {VERSION}")


def write_chunks(db: sqlite3.Connection, json: bytes) -> str:
    """Store a JSON text, and return the value for its row's `chunks` column."""
    starts = range(0, len(json), _CHUNK_BYTES)
    numbers = sorted(number for [number] in db.execute(_TAKE_FREE_CHUNKS, (len(starts),)))
    [last] = db.execute("SELECT coalesce(max(number), 0) FROM chunks").fetchone()
    numbers += range(last + 1, last + 1 + len(starts) - len(numbers))
    pieces = (json[start : start + _CHUNK_BYTES].ljust(_CHUNK_BYTES, b"\0") for start in starts)
    db.executemany(_PUT_CHUNK, zip(numbers, pieces, strict=True))
    return to_json(numbers).decode()


def read_chunks(db: sqlite3.Connection, json: bytes, chunks: str) -> bytes:
    """Return a row's text. Rows from before format 3 have it in their `json` column."""
    # JSON has no zero bytes, so those at the end are padding.
    return json or b"".join(data for [data] in db.execute(_GET_CHUNKS, (chunks,))).rstrip(b"\0")


def item_digest(before: bytes, json: bytes) -> bytes:
    """Return an item's digest. `before` is its parent's digest, or its owner if it has none."""
    return hashlib.sha256(before + json).digest()


def change_owners(db: sqlite3.Connection, owners: Mapping[bytes, bytes]) -> None:
    """Transfer everything that each old owner has to its new owner."""
    for old, new in owners.items():
        # An item's number is higher than its parent's, so parents come first.
        query = "SELECT number FROM items WHERE owner = ? ORDER BY number"
        for [number] in db.execute(query, (old,)).fetchall():
            _move_item(db, number, new)
        for table in _OWNED_TABLES:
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
