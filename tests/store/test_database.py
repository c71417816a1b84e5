"""What holds on either database: writers that race, any text, and errors that quote none."""

import asyncio
import io
import time
from contextlib import closing
from random import Random

import pytest
import sqlalchemy as sa

from endturn.core.errors import NotFoundError, SetupError
from endturn.core.store_url import StoreUrl
from endturn.store import tables
from endturn.store.conversations import ConversationStore, NewItem
from endturn.store.database import Database, StoreError, StoreUnavailableError, now
from endturn.store.files import FileStore
from endturn.store.responses import Events, Record, ResponseStore, StoredItem
from endturn.store.triggers import drop_triggers, install_triggers
from tests.store.queries import is_empty
from tests.support.postgres import PASSWORD
from tests.support.server import wait_until

SIZE, HOUR = 2**30, 3600


def totals(db):
    return set(db.execute(sa.select(tables.usage).where(tables.usage.c.bytes != 0)))


def recounted(db):
    drop_triggers(db)
    install_triggers(db)
    return totals(db)


def test_racing_servers_lose_no_shared_item_and_count_every_byte(location):
    async def work(store, seed):
        random = Random(seed)
        for turn in range(15):
            name, owner = f"{seed}-{turn}", random.choice([b"a", b"b"])
            texts = [random.choice([b"x", b"y"]) * 700 for _ in range(random.randint(1, 4))]
            await store.add(owner, Record(name, b"{}", [StoredItem(None, t) for t in texts], []))
            if found := await store.conversation(owner, name, with_output=True):
                assert [item.json for item in found] == texts
                whole.append(name)
            await (store.delete(owner, name) if random.random() < 0.5 else store.trim())

    async def run(stores):
        await asyncio.gather(*(work(stores[seed % 3], seed) for seed in range(6)))
        database = stores[0].database
        assert await database.read(totals) == await database.write(recounted) != set()
        await ResponseStore(database, SIZE, 0).trim()
        assert await is_empty(stores[0])

    whole, stores = [], [ResponseStore(Database(location), 30_000, HOUR) for _ in range(3)]
    with closing(stores[0].database), closing(stores[1].database), closing(stores[2].database):
        asyncio.run(run(stores))
    assert len(whole) > 45


def test_long_conversation_shares_its_items_wherever_it_branches(location):
    async def run(store):
        items = [StoredItem(None, b"%d" % i) for i in range(1200)]
        forks = {str(n): [*items[:n], *[StoredItem(None, b"x")] * 30] for n in (1200, 1190, 3, 0)}
        for name, each in forks.items():
            await store.add(b"", Record(name, b"{}", each[:-2], each[-2:]))
        count = sa.select(sa.func.count()).select_from(tables.items)
        assert await store.database.read(lambda db: db.scalar(count)) == 1200 + 4 * 30
        for name, each in forks.items():
            assert await store.conversation(b"", name, with_output=False) == each[:-2]
            assert await store.conversation(b"", name, with_output=True) == each
            await store.delete(b"", name)
        assert await is_empty(store)

    with closing(database := Database(location)):
        asyncio.run(run(ResponseStore(database, SIZE, HOUR)))


def test_any_text_can_be_stored_and_looked_for(location):
    texts = ["a\0b", "\ud800", '\uffff"x"', "\\u0000", "é%s:x", Random(0).randbytes(5000).hex()]

    async def run(database):
        files, responses = FileStore(database, SIZE, HOUR), ResponseStore(database, SIZE, HOUR)
        talks = ConversationStore(database, files, HOUR)
        await talks.create(b"", "c", b"{}", [NewItem("", b"a\0b", text) for text in texts])
        assert [item.id for item in (await talks.items(b"", "c", 9, SIZE)).items] == texts
        for text in texts:
            assert await talks.item(b"", "c", text) == (text, b"a\0b")
            with pytest.raises(NotFoundError):
                await talks.get(b"", text)
            assert await responses.cancel(b"", text) is None
            assert await responses.items(b"", [text], SIZE) == [None]
            file = await files.add(b"", io.BytesIO(b"x"), text, None)
            assert await files.table.page(b"", None, 1, "desc", "batch") == [file]
            assert await files.table.page(b"", None, 1, "desc", text) == []
            assert not await files.delete(b"", text)

    with closing(database := Database(location)):
        asyncio.run(run(database))


def test_failure_quotes_nothing_that_was_being_stored(location, caplog):
    def job(db):
        row = {"id": "PIN 4821", "owner": b"", "written_at": 0}
        db.execute(tables.conversations.insert(), [row, row])

    with closing(Database(location)) as database, pytest.raises(StoreError) as raised:
        asyncio.run(database.write(job))
    assert (raised.value.status, len(caplog.records)) == (500, 1)
    assert "4821" not in f"{caplog.text} {raised.value}"


@pytest.mark.slow
class TestPostgres:
    @pytest.fixture
    def url(self, postgres):
        return StoreUrl.parse(postgres.new_url())

    def test_replica_with_a_wrong_clock_fails_no_running_response(self, url, monkeypatch):
        async def run(store):
            await store.begin(b"", Record("a", b"{}", [], []), has_events=False)
            real = time.time
            monkeypatch.setattr(time, "time", lambda: real() + 2 * HOUR)
            assert await store.database.read(now) == pytest.approx(real(), abs=60)
            await store.trim()
            assert await store.is_running(b"", "a")

        with closing(database := Database(url)):
            asyncio.run(run(ResponseStore(database, SIZE, HOUR)))

    def test_lease_that_ran_out_in_an_outage_can_be_renewed(self, postgres):
        url = postgres.new_url()
        with closing(database := Database(StoreUrl.parse(url))):
            store = ResponseStore(database, SIZE, HOUR)
            asyncio.run(store.begin(b"", Record("a", b"{}", [], []), has_events=False))
            postgres.execute("UPDATE responses SET lease_until = lease_until - 60", url)
            postgres.stop()
            wait_until(lambda: database.is_away, "the outage is seen")
            postgres.start()
            wait_until(lambda: not database.is_away, "the database is back")
            assert asyncio.run(store.response(b"", "a")).status == "queued"
            assert asyncio.run(store.renew(b"", "a", Events(0, b"")))

    def test_replica_that_freezes_in_a_write_does_not_stop_the_others(self, url):
        async def run(frozen, other):
            def stall(db):
                loop.call_soon_threadsafe(has_lock.set)
                wait_until(lambda: others_wrote, "the other replica has written")
                db.execute(tables.usage.delete())

            loop, has_lock, others_wrote = asyncio.get_running_loop(), asyncio.Event(), []
            stalled = asyncio.create_task(frozen.write(stall))
            await has_lock.wait()
            others_wrote.append(await other.write(now))
            with pytest.raises(StoreUnavailableError):
                await stalled
            assert await frozen.write(now) >= others_wrote[0]

        with closing(Database(url)) as frozen, closing(Database(url)) as other:
            asyncio.run(run(frozen, other))

    @pytest.mark.parametrize(
        ("old", "new", "reason"),
        [
            (PASSWORD, f"{PASSWORD}x", "password authentication failed"),
            ("/store_", "/other_", "does not exist"),
            ("/store_0", "/store_0?sslmode=sometimes", "sslmode"),
            ("/store_0", f"/store_0?password=a&x=b{PASSWORD}", "does not know"),
        ],
    )
    def test_mistake_in_the_url_stops_the_start(self, postgres, old, new, reason):
        with pytest.raises(SetupError, match=reason) as raised:
            Database(StoreUrl.parse(postgres.url.replace(old, new)))
        assert PASSWORD not in str(raised.value)
