"""The store, against a plain dictionary, and its format against a file's first version."""

import asyncio
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endturn.dialects.responses.stored import unpack
from endturn.errors import SetupError
from endturn.store.database import FILE_NAME, Database
from endturn.store.responses import Record, ResponseStore, StoredItem

ADDITIONS = st.tuples(st.sampled_from([b"a", b"b"]), st.lists(st.sampled_from([b"x", b"y"])))


def opened(folder, max_bytes=2**30):
    return ResponseStore(Database(str(folder)), max_bytes, float("inf"))


def record(name, texts):
    output = StoredItem(f"msg_{name}", name.encode())
    return Record(name, b"{}", [StoredItem(None, text) for text in texts], [output])


def one(store, query):
    return store.database.read(lambda db: db.execute(query).fetchone()[0])


@settings(max_examples=25)
@given(st.lists(ADDITIONS, max_size=6), st.randoms())
def test_deleting_a_response_harms_no_other_and_leaves_nothing(additions, random):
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

    with tempfile.TemporaryDirectory() as folder, closing((store := opened(folder)).database):
        asyncio.run(run(store))


def test_resent_conversation_costs_only_its_new_items(tmp_path):
    async def run(store):
        texts = []
        for turn in map(str, range(20)):
            await store.add(b"", record(turn, texts := [*texts, b"question"]))
            texts.append(turn.encode())
        return await one(store, "SELECT count(*) FROM items")

    with closing((store := opened(tmp_path)).database):
        assert asyncio.run(run(store)) == 40


def test_two_writers_share_one_bound(tmp_path):
    async def run(stores):
        records = [record(str(i), [b"%d" % i * 10_000]) for i in range(10, 70)]
        await asyncio.gather(*(stores[i % 2].add(b"", r) for i, r in enumerate(records)))
        await stores[0].add(b"", record("last", []))
        assert [await stores[1].response(b"", name) for name in ("10", "last")] == [None, b"{}"]

    stores = [opened(tmp_path, 200_000) for _ in range(2)]
    with closing(stores[0].database), closing(stores[1].database):
        asyncio.run(run(stores))
    assert (tmp_path / FILE_NAME).stat().st_size < 250_000


def test_expired_response_and_its_items_are_gone(tmp_path):
    async def run(store):
        await store.add(b"", record("a", [b"x"]))
        assert await store.items(b"", ["msg_a"], 100) == [b"a"]
        later = replace(store, max_age=0)
        assert await later.response(b"", "a") is None
        assert await later.items(b"", ["msg_a"], 100) == [None]

    with closing((store := opened(tmp_path)).database):
        asyncio.run(run(store))


def test_first_format_still_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as old:
        old.executescript(Path(__file__).with_name("format-1.sql").read_text())
    with closing((store := opened(tmp_path)).database):
        items = asyncio.run(store.conversation(b"", "resp_1", with_output=True))
    assert [unpack(item.json).role for item in items] == ["user", "assistant"]


def test_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / FILE_NAME).write_text("Not SQLite. " * 100)
    with pytest.raises(SetupError, match=f"{FILE_NAME} cannot be opened.*--state-dir"):
        Database(str(tmp_path))
