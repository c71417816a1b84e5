"""Two real servers on one PostgreSQL, which comes and goes, and a folder's store copied there."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.batches.calls import ids_in, reach
from tests.batches.upstream import running_upstream
from tests.store.test_first_release import restore
from tests.support.postgres import PASSWORD
from tests.support.server import ENDTURN, Server, endturn, refusal, wait_until

pytestmark = pytest.mark.slow
AWAY = 503, "store_unavailable", None


@pytest.fixture(scope="module")
def upstream():
    with running_upstream() as server:
        yield server


def serving(upstream, *flags, **options):
    return Server("small", *upstream.flags, *flags, engine="remote", command=[ENDTURN], **options)


@pytest.fixture(scope="module")
def replicas(postgres, upstream):
    url = postgres.new_url()
    with ExitStack() as stack, ThreadPoolExecutor() as threads:

        def start(flags, env):
            return stack.enter_context(serving(upstream, *flags, env=env))

        servers = list(threads.map(start, [("--store", url), ()], [{}, {"ENDTURN_STORE": url}]))
        yield servers
        assert not any(PASSWORD in each.log or "Traceback" in each.log for each in servers)


def respond(server, **body):
    return server.http.post("/v1/responses", json={"input": "Hi", **body})


def texts(items):
    return [item.content[0].text for item in items]


def test_replicas_continue_each_others_responses_and_conversations(replicas):
    one, other = (each.client for each in replicas)
    first = one.responses.create(input="a\0b")
    *_, last = other.responses.create(input="c", previous_response_id=first.id, stream=True)
    items = one.responses.input_items.list(last.response.id, order="asc")
    assert texts(items) == ["a\0b", "a\0b", "c"]
    other.responses.delete(first.id)
    assert replicas[0].http.get(f"/v1/responses/{first.id}").status_code == 404
    assert replicas[0].http.get("/v1/responses/a%00b").status_code == 404

    talk = one.conversations.create().id
    other.responses.create(input="d", conversation=talk)
    queued = one.responses.create(input="e", conversation=talk, background=True)
    wait_until(lambda: other.responses.retrieve(queued.id).status == "completed", "it has ended")
    assert texts(other.conversations.items.list(talk, order="asc")) == ["d", "d", "e", "d"]


@contextmanager
def stopped(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


@pytest.mark.parametrize("is_silent", [False, True], ids=["stopped", "silent"])
def test_outage_refuses_only_what_needs_the_store_and_then_ends(
    postgres, upstream, replicas, is_silent, monkeypatch
):
    server, logged, may_answer = replicas[0], len(replicas[0].log), threading.Event()
    kept = respond(server).json()["id"]
    monkeypatch.setattr(upstream, "status_for", lambda t: 200 * (t != "Wait" or may_answer.wait()))
    running = respond(server, input="Wait", background=True).json()["id"]
    with postgres.frozen() if is_silent else stopped(postgres), ThreadPoolExecutor(20) as threads:
        # These are under way before the server can know of the outage.
        for reply in threads.map(server.http.get, [f"/v1/responses/{kept}"] * 20):
            assert (refusal(reply), reply.headers["retry-after"]) == (AWAY, "2")
        wait_until(lambda: "is away" in server.log[logged:], "the outage is seen")
        may_answer.set()
        for reply in (
            respond(server, store=True),
            respond(server, store=True, stream=True),
            respond(server, background=True),
            respond(server, previous_response_id=kept),
            respond(server, conversation="conv_a"),
            server.http.post("/v1/conversations"),
            server.http.post("/v1/files", files={"file": b"x"}),
            server.http.get("/v1/batches"),
        ):
            assert refusal(reply) == AWAY
        for reply in respond(server), respond(server, stream=True):
            assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, "store")
            assert '"store":true' not in reply.text
        served = [respond(server, store=False), server.post_chat()]
        served += map(server.http.get, ["/health", "/ready", "/metrics", "/v1/models"])
        assert {reply.status_code for reply in served} == {200}
        wait_until(lambda: "is away" in replicas[1].log, "both have seen it")

    for each in replicas:
        wait_until(lambda: respond(each, previous_response_id=kept).is_success, "it is back")  # noqa: B023
    api = replicas[1].client.responses
    wait_until(lambda: api.retrieve(running).output_text == "Wait", "the answer is stored")
    lines = [line for line in server.log[logged:].splitlines() if '"request_id"' not in line]
    assert len(lines) <= 3, lines


def test_server_starts_during_an_outage_and_creates_the_store_later(postgres, upstream):
    url = postgres.new_url()
    with ExitStack() as stack:
        with stopped(postgres):
            flags = "--store", url, "--named-api-key", "web=secret"
            server = stack.enter_context(serving(upstream, *flags, key="plain"))
            assert server.post_chat().is_success
            assert refusal(respond(server, store=True)) == AWAY
        wait_until(lambda: respond(server, store=True).is_success, "the store is created")
        assert PASSWORD not in server.log


def on_disk(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_copy_of_an_old_store_is_whole_and_can_be_repeated(postgres, upstream, tmp_path):
    _, second, _ = restore(folder := tmp_path / "state")
    url, before = postgres.new_url(), on_disk(folder)
    first = endturn("copy-store", folder, url)
    assert first.stdout.startswith("Copied into postgresql://endturn@"), first.stderr
    again = endturn("copy-store", folder, env={"ENDTURN_STORE": url})
    assert (again.returncode, again.stdout[:14]) == (0, "Nothing to do."), again.stderr
    assert on_disk(folder) == before

    upstream.asked.clear()
    with serving(upstream, "--store", url, "--named-api-key", "web=old", key="plain") as server:
        web = server.client.with_options(api_key="old")
        [batch] = web.batches.list()
        assert ids_in(web, reach(web, batch, "completed").output_file_id) == ["a", "b", "c"]
        assert upstream.asked == ["c"]
        third = web.responses.create(input="Third.", previous_response_id=second)
        items = web.responses.input_items.list(third.id, order="asc")
        assert texts(items) == ["First.", "First.", "Second.", "First.", "Third."]

    refused = endturn("copy-store", folder, url)
    assert (refused.returncode, "is not empty" in refused.stderr) == (2, True)


def test_copy_after_a_kill_is_all_or_nothing(postgres, upstream, tmp_path):
    content = bytes(range(256)) * 20_000
    with serving(upstream, "--state-dir", tmp_path) as server:
        client = server.client
        client.responses.delete(client.responses.create(input="x" * 9000).id)
        talk = client.conversations.create().id
        kept = client.responses.create(input="y" * 2000, conversation=talk)
        file = client.files.create(file=("a", content), purpose="user_data")
        server.process.kill()

    url = postgres.new_url()
    with serving(upstream, "--store", url) as server:
        postgres.execute("ALTER TABLE responses ADD CONSTRAINT no_room CHECK (false)", url)
        failed = endturn("copy-store", tmp_path, url)
        assert (failed.returncode, "no_room" in failed.stderr) == (2, True)
        assert postgres.execute("SELECT count(*) FROM chunks", url) == [(0,)]
        postgres.execute("ALTER TABLE responses DROP CONSTRAINT no_room", url)
        copied = endturn("copy-store", tmp_path, url)
        assert copied.returncode == 0, copied.stderr

        client = server.client
        assert client.responses.retrieve(kept.id) == kept
        assert texts(client.conversations.items.list(talk)) == ["y" * 2000] * 2
        assert client.files.content(file.id).content == content
        client.files.delete(client.files.create(file=("b", b"b"), purpose="user_data").id)
        client.files.delete(file.id)
        client.conversations.delete(talk)
        client.responses.delete(kept.id)
    left = "SELECT (SELECT count(*) FROM chunks), (SELECT sum(abs(bytes)) FROM usage)"
    assert postgres.execute(left, url) == [(0, 0)]
