"""Conversations in the store: their owners, their bounds, and the upgrade that adds them."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from endturn.core.errors import NotFoundError, RequestError
from endturn.store.conversations import ConversationStore, NewItem
from endturn.store.database import FILE_NAME, Database
from endturn.store.files import FileStore
from endturn.store.responses import Record, ResponseStore, StoredItem
from endturn.store.schema import MIGRATIONS, write_chunks

SIZE, HOUR = 400_000, 3600


@pytest.fixture
def store(tmp_path):
    with closing(database := Database(str(tmp_path), owner_count=2)):
        yield ConversationStore(database, FileStore(database, SIZE, HOUR), HOUR)


def one(store, query):
    return store.database.read(lambda db: db.execute(query).fetchone()[0])


def test_full_store_refuses_items_loses_none_and_leaves_others_their_share(store):
    async def run():
        responses = ResponseStore(store.database, SIZE, HOUR)
        await responses.add(b"quiet", Record("kept", b"{}", [StoredItem(None, b"q" * 200_000)], []))
        await store.create(b"busy", "a", b"{}", [])
        with pytest.raises(RequestError, match="--max-store-bytes"):
            for count in range(1000):
                await store.add_items(b"busy", "a", [NewItem(str(count), b"x" * 600)])
        with pytest.raises(RequestError, match="--max-store-bytes"):
            await store.admit(b"busy", "a", 600)
        assert len((await store.items(b"busy", "a", 1000, SIZE)).items) == count > 200
        await store.create(b"quiet", "b", b"{}", [NewItem("a", b"x" * 150_000)])
        await responses.trim()
        assert await responses.response(b"quiet", "kept")

    asyncio.run(run())


def test_conversation_is_its_owners_alone_and_follows_a_new_name(store):
    async def run():
        await store.create(b"old", "a", b"{}", [NewItem("i", b"x")])
        store.database.adopt({b"old": b"new"})
        for call in (
            store.get(b"old", "a"),
            store.replace(b"old", "a", b"[]"),
            store.add_items(b"old", "a", [NewItem("j", b"y")]),
            store.admit(b"old", "a", 1),
            store.items(b"old", "a", 9, 9),
            store.item(b"old", "a", "i"),
            store.delete_item(b"old", "a", "i"),
            store.delete(b"old", "a"),
        ):
            with pytest.raises(NotFoundError):
                await call
        assert await store.items(b"new", "a", 9, 9) == ([("i", b"x")], False)

    asyncio.run(run())


def test_page_that_is_too_large_says_that_there_is_more(store):
    async def run():
        await store.create(b"", "a", b"{}", [NewItem(name, b"x" * 10) for name in "abc"])
        items, has_more = await store.items(b"", "a", 9, 15)
        assert (len(items), has_more) == (2, True)

    asyncio.run(run())


def test_deleted_and_expired_conversations_leave_nothing(store):
    async def run():
        for name in "ab":
            await store.create(b"", name, b"{}", [NewItem("i", b"x"), NewItem("j", b"y")])
            await store.replace(b"", name, b"[1]")
        await store.delete_item(b"", "a", "i")
        await store.delete(b"", "a")
        await store.trim()
        assert await store.get(b"", "b") == b"[1]"
        await replace(store, max_age=0).trim()
        assert await one(store, "SELECT total(abs(bytes)) FROM usage") == 0
        assert await one(store, "SELECT count(*) FROM chunks WHERE data != zeroblob(496)") == 0

    asyncio.run(run())


def test_third_format_is_upgraded_with_its_responses(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as old, old:
        for statement in (each for step in MIGRATIONS[:3] for each in step):
            old.execute(statement)
        row = "INSERT INTO responses VALUES ('a', x'', strftime('%s'), NULL, NULL, x'', ?)"
        old.execute(row, [write_chunks(old, b"{}")])
        old.execute("PRAGMA user_version = 3")
    with closing(database := Database(str(tmp_path))):
        stored = asyncio.run(ResponseStore(database, SIZE, HOUR).response(b"", "a"))
    assert stored == (b"{}", None, False)
