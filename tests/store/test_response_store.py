"""Compares the store with a plain dictionary, and opens a file in the first format."""

import asyncio
import io
import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endturn.core.errors import RequestError, SetupError
from endturn.dialects.responses.stored import unpack
from endturn.store.database import FILE_NAME, REMOVALS_PER_WRITE, Database
from endturn.store.files import FileStore
from endturn.store.responses import Events, NoRoomError, Record, ResponseStore, StoredItem
from tests.store.queries import is_empty, one

ADDITIONS = st.tuples(st.sampled_from([b"a", b"b"]), st.lists(st.sampled_from([b"x", b"y"])))


def opened(location, max_bytes=2**30):
    return ResponseStore(Database(location), max_bytes, float("inf"))


def record(name, texts):
    output = StoredItem(f"msg_{name}", name.encode())
    return Record(name, b"{}", [StoredItem(None, text) for text in texts], [output])


@settings(max_examples=25)
@given(st.lists(ADDITIONS, max_size=6), st.randoms())
def test_deleting_a_response_harms_no_other_and_leaves_nothing(new_location, additions, random):
    async def run(store):
        left = {str(i): addition for i, addition in enumerate(additions)}
        for name, (owner, texts) in left.items():
            await store.add(owner, record(name, texts))
        for deleted in random.sample(list(left), len(left)):
            for name, (owner, texts) in left.items():
                items = await store.conversation(owner, name, with_output=True)
                assert [item.json for item in items] == [*texts, name.encode()]
            assert not await store.delete(b"stranger", deleted)
            assert await store.delete(left.pop(deleted)[0], deleted)
        assert await one(store, "SELECT count(*) FROM items") == 0
        assert await is_empty(store)

    with closing((store := opened(new_location())).database):
        asyncio.run(run(store))


def test_resent_conversation_costs_only_its_new_items(location):
    async def run(store):
        texts = []
        for turn in map(str, range(20)):
            await store.add(b"", record(turn, texts := [*texts, b"question"]))
            texts.append(turn.encode())
        return await one(store, "SELECT count(*) FROM items")

    with closing((store := opened(location)).database):
        assert asyncio.run(run(store)) == 40


def test_two_writers_share_one_bound(location):
    async def run(stores):
        records = [record(str(i), [b"%d" % i * 10_000]) for i in range(10, 70)]
        await asyncio.gather(*(stores[i % 2].add(b"", r) for i, r in enumerate(records)))
        await stores[0].add(b"", record("last", []))
        assert await stores[1].response(b"", "10") is None
        assert (await stores[1].response(b"", "last")).json == b"{}"

    Database(location).close()
    empty = isinstance(location, str) and (Path(location) / FILE_NAME).stat().st_size
    stores = [opened(location, 200_000) for _ in range(2)]
    with closing(stores[0].database), closing(stores[1].database):
        asyncio.run(run(stores))
    if folder := stores[0].database.folder:
        assert (folder / FILE_NAME).stat().st_size < empty + 250_000


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([b"a", b"b"]), st.integers(1, 90_000)), min_size=15))
def test_owner_within_its_share_loses_nothing_and_the_bound_holds(new_location, additions):
    async def run(store):
        await store.add(b"quiet", record("kept", [b"q" * 50_000]))
        for i, (owner, size) in enumerate(additions):
            await store.add(owner, record(str(i), [b"%d" % i + b"x" * size]))
            assert await one(store, "SELECT sum(bytes) FROM usage") <= store.max_bytes
        assert await store.response(b"quiet", "kept")

    with closing((store := opened(new_location(), 400_000)).database):
        asyncio.run(run(store))


def test_empty_files_are_bounded_and_evict_no_response(location):
    async def run(store):
        await store.add(b"quiet", record("kept", [b"q" * 90_000]))
        files = FileStore(store.database, store.max_bytes, 3600)
        with pytest.raises(RequestError, match="--max-store-bytes"):
            for _ in range(60):
                await files.add(b"busy", io.BytesIO(), "\N{SNOWMAN}" * 255, None)
        await store.trim()
        assert await store.response(b"quiet", "kept")

    with closing((store := opened(location, 200_000)).database):
        asyncio.run(run(store))


@pytest.mark.parametrize("limit", [{"max_age": 0}, {"max_bytes": 0}], ids=str)
def test_other_writes_run_while_a_backlog_is_removed(location, limit):
    def count(db):
        return db.exec_driver_sql("SELECT count(*) FROM responses").scalar()

    async def run(store):
        for i in range(backlog := 2 * REMOVALS_PER_WRITE + 1):
            await store.add(b"", record(str(i), []))
        trimming, counts = asyncio.create_task(replace(store, **limit).trim()), set()
        while not trimming.done():
            counts.add(await store.database.write(count))
        await trimming
        assert counts - {0, backlog}
        assert await is_empty(store)

    with closing((store := opened(location)).database):
        asyncio.run(run(store))


def test_full_store_removes_expired_responses_before_any_other(location):
    async def run(store):
        await store.add(b"gone", record("expired", [b"e" * 40_000]))
        await store.add(b"busy", record("kept", [b"k" * 90_000]))
        age = "UPDATE responses SET stored_at = 1 WHERE id = 'expired'"
        await store.database.write(lambda db: db.exec_driver_sql(age).rowcount)
        await store.add(b"busy", record("new", [b"n" * 80_000]))
        assert await store.response(b"busy", "kept")
        assert await one(store, "SELECT count(*) FROM responses") == 2

    with closing((store := replace(opened(location, 200_000), max_age=3600)).database):
        asyncio.run(run(store))


def test_running_response_is_never_evicted_and_blocks_no_other_owner(location):
    async def run(store):
        await store.begin(b"busy", running := record("running", [b"r" * 90_000]), has_events=False)
        await store.add(b"quiet", record("kept", [b"q" * 50_000]))
        with pytest.raises(NoRoomError):
            await store.begin(b"busy", record("more", [b"m" * 90_000]), has_events=False)
        assert await store.finish(b"busy", running._replace(json=b"[]"), Events(0, b"")) is None
        assert (await store.response(b"busy", "running")).json == b"[]"
        assert await store.response(b"quiet", "kept")

    with closing((store := opened(location, 200_000)).database):
        asyncio.run(run(store))


def test_events_that_are_sent_twice_are_stored_once_and_go_with_their_response(location):
    async def run(store):
        await store.begin(b"", record("a", []), has_events=True)
        for events in (Events(0, b"ab"), Events(0, b"abcd"), Events(2, b"cd"), Events(4, b"e")):
            assert await store.renew(b"", "a", events)
        assert [await store.events(b"", "a", start) for start in (0, 4)] == [b"abcde", b"e"]
        assert await store.events(b"stranger", "a", 0) == b""
        await store.delete(b"", "a")
        assert not await store.renew(b"", "a", Events(5, b"f"))
        assert await store.finish(b"", record("a", []), Events(5, b"f")) == "cancelled"
        assert await is_empty(store)

    with closing((store := opened(location)).database):
        asyncio.run(run(store))


def test_stalled_response_finishes_unless_it_was_seen_to_have_failed(location):
    async def run(store):
        for name in ("seen", "unseen"):
            await store.begin(b"", record(name, []), has_events=False)
        await store.database.write(
            lambda db: db.exec_driver_sql("UPDATE responses SET lease_until = 1")
        )
        assert (await store.response(b"", "seen")).status == "failed"
        for name, status in (("seen", "failed"), ("unseen", None)):
            assert await store.renew(b"", name, Events(0, b"")) == (status is None)
            assert await store.finish(b"", record(name, []), Events(0, b"")) == status
            assert (await store.response(b"", name)).status == status

    with closing((store := opened(location)).database):
        asyncio.run(run(store))


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.slow
def test_no_copy_of_a_deleted_text_stays_in_the_files_pages(tmp_path):
    """With the text in ordinary rows, SQLite leaves three of these behind."""

    async def run(store):
        def text():
            return b"<%06d>" % number * random.randint(2, 250)

        for number in range(3000):
            json, items = text(), [[StoredItem(None, text())], [StoredItem(f"m{number}", text())]]
            await store.add(b"a", Record(str(number), json, *items))
            kept.append(number)
            if random.random() < 0.6:
                await store.delete(b"a", str(kept.pop(random.randrange(len(kept)))))
        assert await store.database.checkpoint()

    random, kept = Random(1), []
    with closing((store := opened(str(tmp_path))).database):
        asyncio.run(run(store))
        assert set(map(int, re.findall(rb"<(\d{6})>", on_disk(tmp_path)))) == set(kept)


def test_log_is_emptied_once_another_connections_read_has_ended(tmp_path):
    async def run(store, reader):
        await store.add(b"", record("a", [b"PIN 4821"]))
        reader.execute("BEGIN").execute("SELECT * FROM items").fetchall()
        await store.delete(b"", "a")
        assert not await store.database.checkpoint()
        assert b"PIN 4821" in on_disk(tmp_path)
        reader.commit()
        assert await store.database.checkpoint()
        assert b"PIN 4821" not in on_disk(tmp_path)

    store = opened(str(tmp_path))
    with closing(store.database), closing(sqlite3.connect(tmp_path / FILE_NAME)) as reader:
        asyncio.run(run(store, reader))


def test_owners_with_the_same_conversation_can_be_merged(location):
    async def run(store):
        for owner in "abc":
            await store.add(owner.encode(), record(owner, [b"x", b"y"]))
        store.database.adopt({b"a": b"c", b"b": b"c"})
        for name in "abc":
            items = await store.conversation(b"c", name, with_output=True)
            assert [item.json for item in items] == [b"x", b"y", name.encode()]
            assert await store.delete(b"c", name)
        assert await is_empty(store)

    with closing((store := opened(location)).database):
        asyncio.run(run(store))


def test_expired_response_and_its_items_are_gone(location):
    async def run(store):
        await store.add(b"", record("a", [b"x"]))
        assert await store.items(b"", ["msg_a"], 100) == [b"a"]
        later = replace(store, max_age=0)
        assert await later.response(b"", "a") is None
        assert await later.items(b"", ["msg_a"], 100) == [None]

    with closing((store := opened(location)).database):
        asyncio.run(run(store))


def test_first_format_still_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as old:
        old.executescript(Path(__file__).with_name("format-1.sql").read_text())
    with closing((store := opened(str(tmp_path))).database):
        items = asyncio.run(store.conversation(b"", "resp_1", with_output=True))
    assert [unpack(item.json).role for item in items] == ["user", "assistant"]


def test_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / FILE_NAME).write_text("Not SQLite. " * 100)
    with pytest.raises(SetupError, match=f"{FILE_NAME} cannot be opened.*--state-dir"):
        Database(str(tmp_path))
