"""Conversations in the store: their owners and their bounds."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest

from endturn.core.errors import NotFoundError, RequestError
from endturn.store.conversations import ConversationStore, NewItem
from endturn.store.database import Database
from endturn.store.files import FileStore
from endturn.store.responses import Events, Record, ResponseStore, StoredItem
from tests.store.queries import is_empty

SIZE, HOUR = 400_000, 3600


@pytest.fixture
def store(location):
    with closing(database := Database(location, owner_count=2)):
        yield ConversationStore(database, FileStore(database, SIZE, HOUR), HOUR)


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


def test_background_turn_is_added_once_if_its_commit_is_repeated(store):
    async def run():
        responses, record = ResponseStore(store.database, SIZE, HOUR), Record("r", b"{}", [], [])
        await store.create(b"", "a", b"{}", [])
        await responses.begin(b"", record, has_events=False)

        def add_turn(db):
            store.append(db, b"", "a", [NewItem("new", b"x", "own")])

        for _ in range(2):
            assert await responses.finish(b"", record, Events(0, b""), add_turn) is None
        assert await store.items(b"", "a", 9, 9) == ([("own", b"x")], False)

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
        assert await is_empty(store)

    asyncio.run(run())
