"""The store's tables as they are today, on SQLite and on PostgreSQL.

A new store is created from these declarations, and an older one is brought to them by the
revisions in `migrations/versions`. To change a table, add a revision and raise `FORMAT`.

A table's `info` declares its triggers, which `triggers.py` installs again after every upgrade:

- `usage` maps a kind of usage to the SQL for the bytes that a row adds to its owner's total.
- `derived` marks a table whose rows belong to one database, and so are never copied.

A table with a `chunks` column keeps a text through `texts.py`. Rows with an `owner` column follow
their owner to a new name.
"""

import json
import re
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

FORMAT = 5
"""The number of the latest revision."""

_MARK = "\uffff"
_UNSTORABLE = {
    "sqlite": re.compile(f"^{_MARK}|[\ud800-\udfff]"),
    "postgresql": re.compile(f"^{_MARK}|[\0\ud800-\udfff]"),
}


class AnyText(sa.TypeDecorator[str]):
    """Text that a caller may have chosen. What the database cannot hold is stored escaped."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value and _UNSTORABLE[dialect.name].search(value):
            return _MARK + json.dumps(value)
        return value

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value and value.startswith(_MARK):
            with suppress(ValueError):
                return str(json.loads(value[1:]))
        return value


# SQLite numbers the rows itself only if the key's type is spelt INTEGER.
NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.Double[float]().with_variant(sa.REAL(), "sqlite")
BYTES = sa.LargeBinary()


class JsonField(FunctionElement[str]):
    """A field of the JSON object in a text column. Its value must be a number or ASCII text."""

    type = AnyText()
    inherit_cache = True

    def __init__(self, column: sa.ColumnElement[Any], name: str) -> None:
        super().__init__(column, sa.literal_column(name))


@compiles(JsonField)
def _json_field(element: JsonField, compiler: SQLCompiler, **options: Any) -> str:
    column, name = (compiler.process(each, **options) for each in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"json_extract({column}, '$.{name}')"
    # PostgreSQL refuses the whole object if any string has a NUL or a lone surrogate.
    return rf"(regexp_replace({column}, E'\\\\u[0-9a-f]{{4}}', E'\\\\u0020', 'g')::json->>'{name}')"


def _column(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)


def _owner() -> sa.Column[bytes]:
    return _column("owner", BYTES)


def _chunks() -> sa.Column[str]:
    return _column("chunks", sa.Text, server_default="[]")


# In the SQL for a row's bytes, `{row}` is the row, `{text}` is the size of its chunks, and
# `{file}` is the size of the file that it describes. The constants are for index entries.
_TEXT_ROW = "length({row}.json) + {text} + 200"
_CHUNKED_ROW = "length({row}.chunks) + {text} + 300"
# A row takes up to twice its length, because pages are seldom full.
_OBJECT_ROW = "2 * length({row}.json)"
# Even an empty file counts as a block of the disk.
_FILE = "CASE WHEN {file} > 4096 THEN {file} ELSE 4096 END"

metadata = sa.MetaData()

chunks = sa.Table(
    "chunks",
    metadata,
    _column("number", NUMBER, primary_key=True, autoincrement=False),
    _column("data", BYTES),
)

# This is a stack, so its highest position is also its size. Only SQLite reuses chunks.
free_chunks = sa.Table(
    "free_chunks",
    metadata,
    _column("position", NUMBER, primary_key=True),
    _column("number", NUMBER),
    info={"derived": True},
)

# Triggers keep each owner's totals, so that no write has to add up the rows.
usage = sa.Table(
    "usage",
    metadata,
    _column("kind", sa.Text, primary_key=True),
    _column("owner", BYTES, primary_key=True),
    _column("bytes", NUMBER),
    sqlite_with_rowid=False,
    info={"derived": True},
)

# Items form a tree, so conversations that begin alike share their first items.
items = sa.Table(
    "items",
    metadata,
    _column("number", NUMBER, primary_key=True, autoincrement=False),
    sa.Column("parent", NUMBER),
    _column("digest", BYTES, unique=True),  # Of the owner, this item and all before it.
    _owner(),
    sa.Column("id", AnyText, unique=True),  # Null if the caller chose the item's id.
    _column("json", BYTES),  # Empty, except in rows from before format 3.
    _chunks(),
    sa.Index("items_by_parent", "parent"),
    info={"usage": {"responses": _TEXT_ROW}},
)

responses = sa.Table(
    "responses",
    metadata,
    _column("id", AnyText, primary_key=True),
    _owner(),
    _column("stored_at", TIME),
    sa.Column("last_input", NUMBER),
    sa.Column("last_item", NUMBER),
    _column("json", BYTES),
    _chunks(),
    # These three are null except in a background response. `status` overrides the text's.
    sa.Column("status", sa.Text),
    sa.Column("lease_until", TIME),
    sa.Column("event_bytes", NUMBER),
    sa.Index("responses_by_age", "stored_at"),
    sa.Index("responses_by_last_item", "last_item"),
    sa.Index("responses_by_owner", "owner", "stored_at"),
    info={"usage": {"responses": _TEXT_ROW}},
)

# Each row is a piece of a background response's stream, which ends at byte `stop`.
response_events = sa.Table(
    "response_events",
    metadata,
    _column("response", AnyText),
    _column("stop", NUMBER),
    _owner(),
    _chunks(),
    sa.Index("events_in_order", "response", "stop", unique=True),
    info={"usage": {"responses": _CHUNKED_ROW}},
)

conversations = sa.Table(
    "conversations",
    metadata,
    _column("id", AnyText, primary_key=True),
    _owner(),
    _column("written_at", TIME),
    _chunks(),
    sa.Index("conversations_by_age", "written_at"),
    info={"usage": {"files": _CHUNKED_ROW}},
)

conversation_items = sa.Table(
    "conversation_items",
    metadata,
    _column("conversation", AnyText),
    _column("position", NUMBER),
    _column("id", AnyText),
    _owner(),
    _chunks(),
    sa.Index("items_in_order", "conversation", "position", unique=True),
    # A caller's id can be longer than an entry of a PostgreSQL index.
    sa.Index("items_by_id", "conversation", "id", unique=True).ddl_if(dialect="sqlite"),
    info={"usage": {"files": _CHUNKED_ROW}},
)

files = sa.Table(
    "files",
    metadata,
    _column("number", NUMBER, primary_key=True),
    _column("id", AnyText, unique=True),
    _owner(),
    _column("expires_at", TIME),
    _column("json", sa.Text),
    sa.Index("files_by_expiry", "expires_at"),
    info={"usage": {"files": _FILE}},
)

batches = sa.Table(
    "batches",
    metadata,
    _column("number", NUMBER, primary_key=True),
    _column("id", AnyText, unique=True),
    _owner(),
    sa.Column("expires_at", TIME),  # Null until it has ended.
    _column("json", sa.Text),
    sa.Index("batches_by_expiry", "expires_at"),
    info={"usage": {"files": _OBJECT_ROW}},
)

contents = sa.Table(
    "contents",
    metadata,
    _column("file", sa.Text, primary_key=True),
    sa.Column("size", NUMBER),  # Null until it is complete.
    sa.Column("held_until", TIME),  # Null once it is being erased.
    _column("is_awaited", sa.Boolean),  # Whether it is a batch's output that nobody has fetched.
)

content_pieces = sa.Table(
    "content_pieces",
    metadata,
    _column("file", sa.Text, primary_key=True),
    _column("position", NUMBER, primary_key=True),
    _column("data", BYTES),
)

batch_leases = sa.Table(
    "batch_leases",
    metadata,
    _column("batch", sa.Text, primary_key=True),
    _column("token", sa.Text),
    _column("renewals", NUMBER),
    info={"derived": True},
)

batch_results = sa.Table(
    "batch_results",
    metadata,
    _column("batch", sa.Text, primary_key=True),
    _column("line", NUMBER, primary_key=True),
    _column("part", NUMBER, primary_key=True),
    _column("state", NUMBER),
    _column("is_last", sa.Boolean),
    _column("size", NUMBER),
    _chunks(),
)
