"""Replicas on one store: another goes on with a batch whose server stops, dies or freezes."""

import signal
import sqlite3
import threading
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.batches.calls import finish_lines, ids_in, reach, stored_results, submit
from tests.batches.lines import CHAT
from tests.batches.upstream import running_upstream
from tests.support.postgres import postgres  # noqa: F401
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow


class Replicas:
    """Servers that run one line at a time, on an upstream that holds the line `c` at a gate."""

    def __init__(self, stack, location):
        self.location, self._stack = location, stack
        self.gate = threading.Event()
        self.upstream = stack.enter_context(running_upstream())
        self.upstream.status_for = lambda text: 200 if text != "c" or self.gate.wait(120) else 500
        stack.callback(self.gate.set)

    def start(self, model="small"):
        store = "--store" if "://" in self.location else "--state-dir", self.location
        flags = *self.upstream.flags, *store, "--max-concurrent-requests", 2
        return self._stack.enter_context(Server(model, *flags, engine="remote"))

    def half_done(self, server):
        batch = finish_lines(server.client, submit(server.client, lines("abcd")), 2)
        wait_until(lambda: "c" in self.upstream.asked, "a line waits")
        return batch

    def check_whole(self, server, batch, repeated):
        batch = reach(server.client, batch, "completed")
        assert ids_in(server.client, batch.output_file_id) == [*"abcd"]
        assert batch.request_counts.to_dict() == {"total": 4, "completed": 4, "failed": 0}
        assert Counter(self.upstream.asked) - Counter("abcd") <= Counter(repeated)
        assert "Traceback" not in server.log
        return batch

    @contextmanager
    def no_write_open(self):
        """A process that froze inside a write would keep SQLite's lock from all others."""
        if "://" in self.location:
            yield
        else:
            with closing(sqlite3.connect(f"{self.location}/endturn.sqlite3", timeout=30)) as db:
                db.execute("BEGIN IMMEDIATE")
                yield


def lines(texts, **fields):
    bodies = {text: {"messages": [{"role": "user", "content": text}], **fields} for text in texts}
    return [{"custom_id": text, "url": CHAT, "body": body} for text, body in bodies.items()]


@pytest.fixture(params=["sqlite", "postgres"])
def replicas(request, tmp_path):
    is_file = request.param == "sqlite"
    location = str(tmp_path) if is_file else request.getfixturevalue("postgres").new_url()
    with ExitStack() as stack:
        yield Replicas(stack, location)


def test_batch_passes_through_a_stop_a_kill_and_a_freeze(replicas):
    asked, batch = replicas.upstream.asked, replicas.half_done(first := replicas.start())
    second = replicas.start()
    first.process.terminate()
    wait_until(lambda: asked.count("c") == 2, "it is handed over")
    assert "is gone" not in second.log

    third = replicas.start()
    second.process.kill()
    wait_until(lambda: asked.count("c") == 3, "it is taken over", 60)

    fourth = replicas.start()
    with replicas.no_write_open():
        third.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: asked.count("c") == 4, "it is taken over", 60)
        replicas.gate.set()
        batch = replicas.check_whole(fourth, batch, "ccc")
    finally:
        third.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "has been taken over" in third.log, "the frozen one gives up")
    assert replicas.check_whole(third, batch, "cccd") == batch
    assert len(third.client.files.list().data) == 2
    wait_until(lambda: not stored_results(replicas.location, batch), "the results are only a file")


def test_batch_goes_to_the_replica_that_has_its_model(replicas):
    small, large = replicas.start("small"), replicas.start("large")
    batch = submit(small.client, [*lines("ab", model="large"), *lines("x", model="typo")])
    batch = reach(small.client, batch, "completed")
    assert ids_in(small.client, batch.output_file_id) == ["a", "b"]
    assert ids_in(large.client, batch.error_file_id) == ["x"]


@pytest.mark.parametrize("replicas", ["postgres"], indirect=True)
def test_line_that_ends_in_an_outage_is_kept(replicas, postgres):  # noqa: F811
    batch = replicas.half_done(first := replicas.start())
    second = replicas.start()
    postgres.stop()
    try:
        replicas.gate.set()
        wait_until(lambda: "is paused" in first.log, "a result waits")
    finally:
        postgres.start()
    for server in first, second:
        wait_until(lambda s=server: s.http.get("/v1/batches").is_success, "the store is back")
    assert replicas.check_whole(second, batch, "").errors is None
