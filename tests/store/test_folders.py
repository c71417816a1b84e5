"""Stores that kept files and results in folders open whole, even if the upgrade is killed."""

import asyncio
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from endturn.store.batches import HAS_UNFETCHED_RESULTS, BatchStore
from endturn.store.database import FILE_NAME, Database
from endturn.store.results import State

HERE = Path(__file__).parent
[RESULTS] = (HERE / "format-2/batches").iterdir()
[INPUT] = (HERE / "format-2/files").iterdir()
OUTPUT, CONTENT = f"file-{1:024x}", b"0123456789" * 250_000


def old_store(folder, number):
    """The store of a server that was killed in a batch, with an output that nobody has fetched."""
    shutil.copytree(HERE / "format-2", folder)
    with closing(sqlite3.connect(":memory:")) as first:
        first.executescript((folder / "dump.sql").read_text())
        [(batch,)] = first.execute("SELECT json FROM batches")
    dump = folder / "dump.sql" if number == 2 else HERE / f"format-{number}.sql"
    with closing(sqlite3.connect(folder / FILE_NAME)) as db, db:
        db.executescript(dump.read_text() + "; DELETE FROM batches; DELETE FROM files;")
        stale = json.loads(batch) | {"request_counts": {"total": 3, "completed": 1, "failed": 0}}
        row = RESULTS.name, json.dumps(stale)
        db.execute("INSERT INTO batches VALUES (NULL, ?, x'', NULL, ?)", row)
        for name in INPUT.name, OUTPUT:
            row = name, json.dumps({"id": name, "bytes": 1})
            db.execute("INSERT INTO files VALUES (NULL, ?, x'', 1e12, ?)", row)
    (folder / "files" / OUTPUT).write_bytes(CONTENT)
    (folder / f"files/file-{2:024x}").write_bytes(b"An upload whose server was killed.")
    (folder / "batches" / OUTPUT).touch()
    (folder / "batches" / ("lock" if number == 2 else f"lock-{3:016x}")).touch()
    a, b = RESULTS.read_bytes().splitlines(keepends=True)
    outage = b.replace(b'"status_code":200', b'"status_code":503')
    (folder / "batches" / RESULTS.name).write_bytes(outage + a + b"\0damage\n" + b + a[:40])
    return folder


def check_whole(folder):
    async def main(store):
        for name, content in (INPUT.name, INPUT.read_bytes()), (OUTPUT, CONTENT):
            assert b"".join([piece async for piece in store.files.contents.read(name)]) == content
        [(_, batch, _)] = await store.unfinished()
        assert batch["request_counts"] == {"total": 3, "completed": 2, "failed": 0}
        states = [each async for each in store.results.states(batch["id"])]
        assert states == [(1, State.COMPLETED), (2, State.COMPLETED)]
        [results] = [some async for some in store.results.in_order(batch["id"], succeeded=True)]
        assert b"".join(results) == RESULTS.read_bytes()
        await database.write(lambda db: db.exec_driver_sql("DELETE FROM batch_results"))
        assert await database.read(lambda db: db.scalar(HAS_UNFETCHED_RESULTS))
        await store.files.contents.mark_fetched(OUTPUT)
        assert not await database.read(lambda db: db.scalar(HAS_UNFETCHED_RESULTS))

    with closing(Database(str(folder))) as database:
        asyncio.run(main(BatchStore(database, 2**30, 3600)))
    assert not any(path.is_dir() for path in folder.iterdir())


@pytest.mark.parametrize("number", [2, 3, 4])
def test_files_and_results_move_into_the_database(tmp_path, number):
    check_whole(old_store(tmp_path / "state", number))


def test_files_that_the_operator_keeps_in_the_state_dir_stay(tmp_path):
    names = "files/file-1.txt", "batches/batch_1.jsonl", "batches/file-list", "batches/lock-notes"
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    Database(str(tmp_path)).close()
    assert tuple((tmp_path / name).read_text() for name in names) == names


class Killed(BaseException):
    pass


@pytest.mark.parametrize("step", ["before a commit", "before a removal"])
@pytest.mark.parametrize("count", range(4))
def test_move_that_is_cut_short_goes_on_at_the_next_start(tmp_path, monkeypatch, step, count):
    folder, calls, transact = old_store(tmp_path / "state", 4), [], Database.transact

    def die(*_):
        calls.append(None)
        if len(calls) > count + (step == "before a commit"):  # The first commit adds the tables.
            raise Killed

    def transact_and_die(self, mode, job):
        return transact(self, mode, lambda db: die(job(db)))

    with monkeypatch.context() as patch:
        if step == "before a commit":
            patch.setattr(Database, "transact", transact_and_die)
        else:
            patch.setattr(os, "fsync", die)
        with pytest.raises(Killed):
            Database(str(folder))
    check_whole(folder)
