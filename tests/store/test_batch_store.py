"""Files, results and leases, on each database, as two replicas see them."""

import asyncio
import io
import random
from contextlib import closing

import pytest

from endturn.core.errors import RequestError
from endturn.store.batches import BatchStore
from endturn.store.contents import PIECE_BYTES, GoneError
from endturn.store.database import Database, StoreError
from endturn.store.leases import Lease, LeaseLostError
from endturn.store.results import State, first_group, split
from endturn.store.tables import contents
from tests.store.queries import one

OWNER = b"name:web"


@pytest.fixture
def stores(location):
    with closing(Database(location)) as first, closing(Database(location)) as second:
        yield [BatchStore(each, 16 * PIECE_BYTES, 3600) for each in (first, second)]


async def read(store, file_id, *part):
    return b"".join([piece async for piece in store.files.contents.read(file_id, *part)])


async def pieces_left(store):
    return await one(store.table, "SELECT count(*) FROM content_pieces")


async def let_holds_lapse(store):
    await store.table.database.write(lambda db: db.execute(contents.update().values(held_until=1)))


async def claimed(store):
    file = await store.files.add(OWNER, io.BytesIO(b"input"), "in", None)
    batch = await store.add(OWNER, {"input_file_id": file["id"]})
    lease = Lease(OWNER, batch["id"])
    assert await store.claim(lease)
    return lease


async def source_of(content):
    yield content


def test_any_range_of_a_file_is_read_on_another_replica(stores):
    async def main(first, second):
        for size in 0, 1, PIECE_BYTES, 2 * PIECE_BYTES + 1:
            content = rng.randbytes(size)[:-1].ljust(size, b"\0")
            file = await first.files.add(OWNER, io.BytesIO(content), "in", None)
            assert (file["bytes"], await read(second, file["id"])) == (size, content)
            edges = [min(each, size) for each in (0, 1, PIECE_BYTES - 1, PIECE_BYTES, size)]
            for start, stop in (sorted(rng.sample(edges, 2)) for _ in range(5)):
                assert await read(second, file["id"], start, stop) == content[start:stop]

    rng = random.Random(0)
    asyncio.run(main(*stores))


def test_deleted_file_stays_only_for_the_download_that_has_begun(stores):
    async def main(first, second):
        file = await first.files.add(OWNER, io.BytesIO(bytes(5 * PIECE_BYTES)), "in", None)
        await anext(download := first.files.contents.read(file["id"]))
        assert await second.files.delete(OWNER, file["id"])
        await second.trim()
        assert len([piece async for piece in download]) == 4
        await let_holds_lapse(second)
        await second.trim()
        assert await pieces_left(first) == 0
        with pytest.raises(GoneError):
            await read(first, file["id"])

    asyncio.run(main(*stores))


def test_stalled_upload_is_erased_and_cannot_be_completed(stores):
    async def main(first, second):
        async def stalling():
            yield bytes(PIECE_BYTES)
            await second.trim()
            assert await pieces_left(second) == 1
            await let_holds_lapse(second)
            await second.trim()
            yield b"the rest"

        with pytest.raises(StoreError, match="stalled"):
            await first.files.contents.write("file-a", stalling(), lambda _: None)
        with pytest.raises(RequestError, match="--max-store-bytes"):
            await first.files.add(OWNER, io.BytesIO(bytes(17 * PIECE_BYTES)), "in", None)
        assert await pieces_left(second) == 0

    asyncio.run(main(*stores))


def test_holder_of_a_revoked_lease_can_write_nothing(stores):
    async def main(first, second):
        old = await claimed(first)
        assert not await second.claim(new := Lease(OWNER, old.batch_id))
        [seen] = await second.unfinished()
        await first.renew(old)
        assert not await second.revoke(old.batch_id, seen.beat)
        [seen] = await second.unfinished()
        assert await second.revoke(old.batch_id, seen.beat)
        assert await second.claim(new)
        before = await second.unfinished()
        for write in (
            first.renew(old),
            first.begin(old, 9),
            first.set_needs(old, {}),
            first.add_results(old, split(1, State.COMPLETED, b"late\n")),
            first.explain_pause(old, StoreError(None, "Late.")),
            first.files.contents.write("file-a", source_of(b"late"), old.check),
            first.end(old, "completed", {}, {}),
        ):
            with pytest.raises(LeaseLostError):
                await write
        await first.release(old)
        assert await second.unfinished() == before
        assert [each async for each in second.results.states(old.batch_id)] == []

    asyncio.run(main(*stores))


def test_counts_agree_with_the_results_whatever_is_repeated_or_cut_short(stores):
    async def main(first, second):
        lease, expected = await claimed(first), {}
        for turn in range(40):
            line, state = rng.randint(1, 12), rng.choice([*State][1:])
            result = b"%d" % turn * (PIECE_BYTES if turn % 8 == 7 else 1) + b"\n"
            parts, expected[line] = split(line, state, result), (state, result)
            if len(parts) > 1 and turn > 20:  # Its writer dies.
                del parts[-1], expected[line]
            while group := first_group(parts):
                for _ in range(rng.randint(1, 2)):
                    await first.add_results(lease, group)
                del parts[: len(group)]
        states = {line: state async for line, state in second.results.states(lease.batch_id)}
        assert states == {line: state for line, (state, _) in expected.items()}
        counts = (await second.table.get(OWNER, lease.batch_id))["request_counts"]
        assert counts["completed"] == [*states.values()].count(State.COMPLETED)
        assert counts["failed"] == [*states.values()].count(State.FAILED)
        for succeeded in True, False:
            found = second.results.in_order(lease.batch_id, succeeded=succeeded)
            ordered = (expected[line] for line in sorted(expected))
            wanted = [raw for state, raw in ordered if (state == State.COMPLETED) == succeeded]
            assert [raw async for some in found for raw in some] == wanted
        await first.end(lease, "completed", {}, {})
        await second.trim()
        assert await one(second.table, "SELECT count(*) FROM batch_results") == 0

    rng = random.Random(1)
    asyncio.run(main(*stores))


def test_deleted_files_leave_no_copy_in_sqlite_when_rows_have_moved(tmp_path):
    async def main(store):
        kept = []
        for number in range(300):
            content = b"secret %03d " % number * rng.choice([1, 5, 40, 300])
            file = await store.files.add(OWNER, io.BytesIO(content), "in", None)
            kept.append((number, file["id"]))
        rng.shuffle(kept)
        for _, file_id in kept[50:]:
            await store.files.delete(OWNER, file_id)
        await store.table.database.checkpoint()
        return {number for number, _ in kept[:50]}

    rng = random.Random(2)
    with closing(Database(str(tmp_path))) as database:
        kept = asyncio.run(main(BatchStore(database, 2**30, 3600)))
        disk = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert {number for number in range(300) if b"secret %03d" % number in disk} == kept
