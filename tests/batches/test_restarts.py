"""A stored batch keeps its results, its model and its owner, whatever happens to the server."""

import resource
import sqlite3
from contextlib import closing

import openai
import psutil
import pytest

from tests.batches.calls import finish_lines, ids_in, reach, results, stored_results, submit, when
from tests.batches.lines import CHAT, answer
from tests.support.models import SMOL
from tests.support.server import BOTH_ENGINES, Server, wait_until
from tests.upstreams.upstream import HANG, MockUpstream, Status, relay
from tests.upstreams.upstream import answer as hello

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
# Batches then get one place, so their lines run in order.
ONE_AT_A_TIME = "--max-concurrent-requests", 2


def question(custom_id, text="Hi", **fields):
    body = {"messages": [{"role": "user", "content": text}], **fields}
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


@pytest.fixture
def upstream():
    with MockUpstream() as server:
        yield server
        server.shutdown()


@pytest.fixture
def serve(upstream, tmp_path):
    def start(model="small", *flags):
        fixed = "--state-dir", tmp_path, "--upstream-retries", 0, *ONE_AT_A_TIME
        return relay(model, f"{upstream.url}/v1", *fixed, *flags)

    return start


def half_done(client, upstream):
    """Submit a batch whose lines a and b finish, whose line c hangs and whose line d waits."""
    before = len(upstream.received)
    upstream.will(hello(CHAT), hello(CHAT), [HANG])
    batch = finish_lines(client, submit(client, map(question, "abcd")), 2)
    wait_until(lambda: len(upstream.received) == before + 3, "a line hangs")
    return batch


def edit(state_dir, statement):
    with closing(sqlite3.connect(state_dir / "endturn.sqlite3")) as db, db:
        return db.execute(statement).fetchall()


@pytest.mark.parametrize("engine", BOTH_ENGINES)
@pytest.mark.slow
def test_server_answers_two_named_keys_and_finishes_a_batch_across_a_restart(engine, tmp_path):
    flags = "--state-dir", tmp_path, "--max-model-len", 512, "--max-num-seqs", 2
    keys = "--named-api-key", "bob=key-b"
    countries = [*CAPITALS] * 2
    lines = [
        question(f"{i}", f"What is the capital of {country}?", temperature=0, max_tokens=8)
        for i, country in enumerate(countries)
    ]
    with Server(SMOL, *flags, *keys, "alice=old", engine=engine) as first:
        alice, bob = (first.client.with_options(api_key=key) for key in ("old", "key-b"))
        asked = {"input": "What is the capital of Spain?", "temperature": 0}
        response = bob.responses.create(model=SMOL, max_output_tokens=16, **asked)
        assert "Madrid" in response.output_text
        batch = finish_lines(alice, submit(alice, lines), 1)
    done = stored_results(tmp_path, batch)
    assert 0 < len(done) < len(lines)

    with Server(SMOL, *flags, *keys, "alice=new", engine=engine) as second:
        old, alice, bob = (second.client.with_options(api_key=k) for k in ("old", "new", "key-b"))
        assert bob.responses.retrieve(response.id).output_text == response.output_text
        assert "Paris" in str(bob.chat.completions.create(model=SMOL, **lines[0]["body"]).choices)
        batch = reach(alice, batch, "completed")
        output = results(alice, batch.output_file_id)
        with pytest.raises(openai.AuthenticationError):
            old.batches.retrieve(batch.id)
        with pytest.raises(openai.NotFoundError):
            bob.files.content(batch.output_file_id)
        with pytest.raises(openai.NotFoundError):
            alice.responses.retrieve(response.id)
    for country, result in zip(countries, output, strict=True):
        assert CAPITALS[country] in answer(result)
    assert all(result in output for result in done), "a finished line ran again"


@pytest.mark.slow
def test_batch_waits_for_its_own_model_and_outlives_its_input_file(serve, upstream, tmp_path):
    with serve("small") as first, serve("large") as other:
        batch = half_done(first.client, upstream)
        first.client.files.delete(batch.input_file_id)
        assert other.client.batches.retrieve(batch.id).errors is None, (
            "it runs, so it does not wait"
        )
        first.process.terminate()
        reach(other.client, submit(other.client, [question("own")]), "completed")
        [cause] = when(other.client, batch, lambda latest: latest.errors, "waits").errors.data
        assert cause.code == "model_changed"
        with serve("small") as again:
            batch = reach(again.client, batch, "completed")
            assert (ids_in(again.client, batch.output_file_id), batch.errors) == ([*"abcd"], None)
            query = f"SELECT 1 FROM content_pieces WHERE file = '{batch.input_file_id}'"
            wait_until(lambda: not edit(tmp_path, query), "the input is erased")
    models = [each.body["model"] for each in upstream.received]
    assert models == [*["small"] * 3, "large", *["small"] * 2]


@pytest.mark.slow
def test_other_settings_answer_no_line_and_cancelling_gives_the_results(serve, upstream):
    with serve() as first:
        batch = half_done(first.client, upstream)
    with serve("small", "--sampling-defaults", '{"temperature": 1.5}') as second:
        reach(second.client, submit(second.client, [question("own")]), "completed")
        second.client.batches.cancel(batch.id)
        batch = reach(second.client, batch, "cancelled")
        assert ids_in(second.client, batch.output_file_id) == ["a", "b"]
    assert len(upstream.received) == 4


@pytest.mark.slow
def test_batch_of_a_removed_key_stops_until_the_key_is_back(serve, upstream):
    with serve("small", "--named-api-key", "gone=key-g") as first:
        batch = half_done(first.client.with_options(api_key="key-g"), upstream)
    with serve("small", "--named-api-key", "other=key-o") as second:
        other = second.client.with_options(api_key="key-o")
        reach(other, submit(other, [question("own")]), "completed")
    assert len(upstream.received) == 4
    with serve("small", "--named-api-key", "gone=key-g") as third:
        client = third.client.with_options(api_key="key-g")
        assert reach(client, batch, "completed").request_counts.completed == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "status", "kept"),
    [("no models", "completed", "abcd"), ("no input", "failed", "ab")],
)
def test_no_fault_in_the_store_costs_a_readable_result(
    serve, upstream, tmp_path, harm, status, kept
):
    with serve() as first:
        batch = half_done(first.client, upstream)
    if harm == "no models":  # The first release recorded none.
        edit(tmp_path, "UPDATE batches SET json = json_remove(json, '$.models', '$.needs')")
    else:
        edit(tmp_path, "DELETE FROM contents")
    with serve() as second:
        batch = reach(second.client, batch, status)
        assert ids_in(second.client, batch.output_file_id) == [*kept]
    assert (batch.request_counts.completed, batch.request_counts.total) == (len(kept), 4)


@pytest.mark.slow
def test_line_that_met_an_outage_is_done_after_a_restart(serve, upstream):
    upstream.will(hello(CHAT), *[Status(503)] * 100)
    with serve() as first:
        batch = submit(first.client, map(question, "ab"))
        batch = when(first.client, batch, lambda latest: latest.errors, "says why it waits")
        assert batch.status == "in_progress"
        assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 0}
    upstream.script.clear()
    with serve() as second:
        batch = reach(second.client, batch, "completed")
        assert ids_in(second.client, batch.output_file_id) == ["a", "b"]
    assert (batch.errors, batch.error_file_id) == (None, None)


@pytest.mark.slow
def test_failed_write_pauses_the_batch_with_one_clear_line(serve, upstream):
    upstream.will(*[hello(CHAT, "x" * 1000)] * 1000)
    with serve() as server:
        process, client = psutil.Process(server.process.pid), server.client
        unlimited = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (500_000, unlimited[1]))
        batch = submit(client, map(question, range(400)))
        wait_until(lambda: "is paused: The server's store failed: " in server.log, "so", 90)
        process.rlimit(resource.RLIMIT_FSIZE, unlimited)
        assert ids_in(client, reach(client, batch, "completed").output_file_id) == [*range(400)]
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_temporary_store_is_kept_only_for_results_that_nobody_has_fetched(upstream, tmp_path):
    def start(*flags):
        remote = "--engine", "remote", "--base-url", upstream.url, "--upstream-key-env", "none"
        return Server("small", *remote, *flags, engine="remote", env={"TMPDIR": str(tmp_path)})

    with start() as server:
        batch = reach(server.client, submit(server.client, [question("a")]), "completed")
        assert ids_in(server.client, batch.output_file_id) == ["a"]
    assert not list(tmp_path.glob("endturn-store-*"))

    with start() as server:
        server.client.responses.create(model="small", input="My PIN is 4821.")
        batch = reach(server.client, submit(server.client, [question("b")]), "completed")
        server.process.terminate()
        server.process.wait(45)
        [folder] = tmp_path.glob("endturn-store-*")
        assert f"--state-dir {folder}" in server.log
    assert not any(b"My PIN" in path.read_bytes() for path in folder.glob("endturn.sqlite3*"))
    with start("--state-dir", folder) as server:
        assert ids_in(server.client, batch.output_file_id) == ["b"]
