"""Stores of every earlier format open whole, and one of a later format is refused."""

import asyncio
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from endturn.core.errors import SetupError
from endturn.store.conversations import ConversationStore
from endturn.store.database import FILE_NAME, Database
from endturn.store.files import FileStore
from endturn.store.responses import ResponseStore
from endturn.store.tables import FORMAT
from tests.store.queries import is_empty

DUMPS = {1: "format-1.sql", 2: "format-2/dump.sql", 3: "format-3.sql", 4: "format-4.sql"}
FOREVER = float("inf")


def restored(folder, number):
    with closing(sqlite3.connect(folder / FILE_NAME)) as old:
        old.executescript((Path(__file__).parent / DUMPS[number]).read_text())
    return str(folder)


def layout(db):
    """The tables, columns, indexes and triggers of a SQLite store."""
    look = sa.inspect(db)
    tables = {
        table: (
            {(c["name"], type(c["type"]), c["primary_key"]) for c in look.get_columns(table)},
            {c["name"] for c in look.get_columns(table) if c["nullable"] and not c["primary_key"]},
            {
                (tuple(index["column_names"]), index["unique"])
                for index in look.get_indexes(table, include_auto_indexes=True)
            },
        )
        for table in look.get_table_names()
    }
    return tables, set(db.exec_driver_sql("SELECT sql FROM sqlite_schema WHERE type = 'trigger'"))


@pytest.mark.parametrize("number", DUMPS)
def test_upgraded_store_is_like_a_new_one(tmp_path, number):
    with (
        closing(Database(restored(tmp_path, number))) as old,
        closing(Database(str(tmp_path / "new"))) as new,
    ):
        assert old.transact("read", layout) == new.transact("read", layout)


@pytest.mark.parametrize("number", [3, 4])
def test_upgraded_store_has_its_texts_and_counts_them(tmp_path, number):
    async def run(store):
        assert (await store.response(b"o", "a")).json == b"{}"
        items = await store.conversation(b"o", "a", with_output=True)
        assert [item.json for item in items] == [b"question", b"answer"]
        if number == 4:
            assert await store.events(b"o", "a", 0) == b"events"
            talks = ConversationStore(store.database, FileStore(store.database, 1, 1), FOREVER)
            assert (await talks.item(b"o", "c", "i")).json == b"item"
            await talks.delete(b"o", "c")
        assert await store.delete(b"o", "a")
        assert await is_empty(store)

    with closing(database := Database(restored(tmp_path, number))):
        asyncio.run(run(ResponseStore(database, 2**30, FOREVER)))


def test_upgrade_that_fails_changes_nothing(tmp_path):
    restored(tmp_path, 1)
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as old:
        old.execute("CREATE TABLE conversations (in_the_way)")
        before = list(old.iterdump())
        with pytest.raises(SetupError, match="already exists"):
            Database(str(tmp_path))
        assert list(old.iterdump()) == before


def test_later_format_is_refused(location):
    def age(db):
        db.exec_driver_sql(f"UPDATE endturn_version SET version_num = '{FORMAT + 1}'")
        if db.dialect.name == "sqlite":
            db.exec_driver_sql(f"PRAGMA user_version = {FORMAT + 1}")

    with closing(Database(location)) as database:
        database.transact("write", age)
    with pytest.raises(SetupError, match=f"a later endturn wrote it, in format {FORMAT + 1}"):
        Database(location)


def test_servers_that_start_at_once_create_one_store(location):
    with ThreadPoolExecutor(6) as threads:
        databases = list(threads.map(Database, [location] * 6))
    for database in databases:
        with closing(database):
            versions = sa.text("SELECT * FROM endturn_version")
            assert database.transact("read", lambda db: db.scalars(versions).all()) == [str(FORMAT)]  # noqa: B023


def test_default_store_imports_neither_alembic_nor_psycopg(tmp_path):
    program = "import sys, endturn.store.database as d; d.Database('.'); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert {b"sqlalchemy", b"alembic", b"psycopg"} & set(result.stdout.split()) == {b"sqlalchemy"}
