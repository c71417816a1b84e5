"""Background responses, on two servers that share nothing but a store."""

import json
import sqlite3
import threading
from collections import defaultdict
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from endturn.store.database import FILE_NAME
from tests.dialects.responses.asking import faults, post
from tests.support.openapi import violations
from tests.support.server import Server, events, refusal, wait_until
from tests.support.shared import needs_shared

BOB = {"Authorization": "Bearer key-b"}


class _Gated(BaseHTTPRequestHandler):
    """An upstream that says "One", and then " two." once the question's gate is opened."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        question = body["messages"][-1]["content"]
        self.send_response(400 if question == "refuse" else 200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            self._say("One", None)
            if question not in ("refuse", "break") and self.server.gates[question].wait(60):
                self._say(" two.", "stop", usage={"prompt_tokens": 3, "completion_tokens": 2})
                self.wfile.write(b"data: [DONE]\n\n")

    def _say(self, text, reason, **fields):
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
        self.wfile.write(f"data: {json.dumps({'choices': [choice], **fields})}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Gated) as server:
        server.gates = defaultdict(threading.Event)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        for gate in list(server.gates.values()):
            gate.set()
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def start(upstream, folder):
    flags = [
        *("--engine=remote", f"--base-url=http://127.0.0.1:{upstream.server_port}/v1"),
        *("--upstream-key-env=none", "--state-dir", folder, "--max-concurrent-requests", 1),
        *("--named-api-key", "bob=key-b"),
    ]
    return lambda *more: Server("small", *flags, *more, engine="remote", key="key-a")


@pytest.fixture(scope="module")
def runner(start):
    with start() as server:
        yield server


@pytest.fixture(scope="module")
def other(start):
    with start() as server:
        yield server


@pytest.fixture(autouse=True)
def idle(runner):
    wait_until(lambda: not runner.metric("endturn_requests_running"), "nothing runs")


def ended(server, response_id):
    def read():
        response = server.client.responses.retrieve(response_id)
        return response.status not in ("queued", "in_progress") and response

    return wait_until(read, "the response has ended")


def begin(server, question, **fields):
    """Make a background response, and hang up."""
    reply = post(server, {"Connection": "close"}, input=question, background=True, **fields)
    assert (reply.json()["status"], reply.json()["background"]) == ("queued", True)
    return reply.json()["id"]


def test_real_model_answers_in_the_background(transformers_server):
    response_id = begin(transformers_server, "What is the capital of France?", temperature=0)
    response = ended(transformers_server, response_id)
    assert (response.output_text, response.status) == (
        "The capital of France is Paris.",
        "completed",
    )


def test_it_holds_its_place_until_it_ends_and_is_then_counted(runner, other, upstream):
    conversation = other.client.conversations.create()
    before = runner.metric("endturn_generated_tokens_total")
    response_id = begin(runner, "count", conversation=conversation.id, request_id="counted")
    read = other.client.responses.retrieve
    wait_until(lambda: read(response_id).status == "in_progress", "it runs")
    assert refusal(post(runner, input="count", background=True))[:2] == (429, "overloaded")
    early = post(other, input="count", previous_response_id=response_id)
    assert refusal(early)[::2] == (400, "previous_response_id")

    upstream.gates["count"].set()
    response = ended(other, response_id)
    assert (response.output_text, response.usage.output_tokens) == ("One two.", 2)
    assert len(other.client.conversations.items.list(conversation.id).data) == 2
    assert other.client.responses.cancel(response_id) == response
    line = wait_until(
        lambda: [x for x in runner.log.splitlines() if '"counted"' in x], "it is logged"
    )
    assert json.loads(line[0])["completion_tokens"] == 2
    assert runner.metric("endturn_generated_tokens_total") == before + 2


def test_another_process_cancels_it_and_another_key_cannot(runner, other):
    conversation = other.client.conversations.create()
    response_id = begin(runner, "cancel", conversation=conversation.id)
    path = f"/v1/responses/{response_id}"
    for method, url in [("GET", path), ("POST", f"{path}/cancel"), ("GET", f"{path}?stream=true")]:
        assert other.http.request(method, url, headers=BOB).status_code == 404
    api = other.client.responses
    assert [api.cancel(response_id).status for _ in range(2)] == ["cancelled"] * 2
    wait_until(lambda: not runner.metric("endturn_requests_running"), "it has stopped")
    response = api.retrieve(response_id)
    assert (response.status, response.output_text) == ("cancelled", "One")
    assert other.client.conversations.items.list(conversation.id).data == []


def test_deleting_it_stops_it_for_good(runner, other):
    other.client.responses.delete(response_id := begin(runner, "delete"))
    wait_until(lambda: not runner.metric("endturn_requests_running"), "it has stopped")
    assert other.http.get(f"/v1/responses/{response_id}").status_code == 404


def test_dropped_stream_is_resumed_from_another_process(runner, other, upstream):
    with runner.client.responses.create(input="resume", background=True, stream=True) as live:
        seen = [next(live) for _ in range(3)]
    response_id = seen[0].response.id
    resumed = other.client.responses.retrieve(response_id, stream=True, starting_after=2)
    seen.append(next(resumed))
    upstream.gates["resume"].set()
    seen += resumed
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert "".join(getattr(event, "delta", "") for event in seen) == "One two."
    with other.client.responses.stream(response_id=response_id) as replayed:
        assert replayed.get_final_response().output_text == "One two."
    after_the_end = {"stream": True, "starting_after": len(seen) - 1}
    assert list(other.client.responses.retrieve(response_id, **after_the_end)) == []


def test_cancelled_stream_ends_alike_for_both_of_its_readers(runner, other):
    live = runner.client.responses.create(input="both", background=True, stream=True)
    response_id = (first := next(live)).response.id
    other.client.responses.cancel(response_id)
    *_, last = seen = [first, *live]
    assert (last.type, last.response.status) == ("response.incomplete", "cancelled")
    assert list(other.client.responses.retrieve(response_id, stream=True)) == seen


@needs_shared
@pytest.mark.parametrize("question", ["schema", "break"])
def test_replies_and_events_fit_both_schemas(runner, upstream, question):
    upstream.gates["schema"].set()
    live = events(post(runner, input=question, background=True, stream=True))
    response = json.loads(live[-1])["response"]
    assert response["status"] == {"schema": "completed", "break": "failed"}[question]
    path = f"/v1/responses/{response['id']}"
    assert runner.http.get(path).json() == response
    assert (violations("Response", response), faults(response)) == ([], [])
    for event in events(runner.http.get(f"{path}?stream=true")):
        assert violations("ResponseStreamEvent", json.loads(event)) == []


def test_refusals_are_statuses(runner, upstream):
    assert post(runner, input="refuse", background=True).status_code == 400
    upstream.gates["plain"].set()
    response = runner.client.responses.create(input="plain")
    with pytest.raises(openai.BadRequestError, match="only a background response"):
        runner.client.responses.cancel(response.id)
    for query, param in [("stream=true", "stream"), ("starting_after=1", "starting_after")]:
        assert refusal(runner.http.get(f"/v1/responses/{response.id}?{query}"))[::2] == (400, param)


@pytest.mark.slow
def test_drain_lets_it_finish(start, other, upstream):
    with start() as server:
        response_id = begin(server, "drain")
        server.process.terminate()
        wait_until(lambda: "Draining 1 open" in server.log, "it drains")
        upstream.gates["drain"].set()
        assert server.process.wait(30) == 0
    assert other.client.responses.retrieve(response_id).output_text == "One two."


@pytest.mark.slow
def test_one_that_outlasts_the_drain_fails_with_the_reason_and_its_text(start, other):
    with start("--shutdown-timeout", 0.1) as server:
        response_id = begin(server, "outlast")
    response = other.client.responses.retrieve(response_id)
    assert (response.status, response.output_text) == ("failed", "One")
    assert "shutting down" in response.error.message


def test_one_whose_process_died_reads_as_failed(start, other, folder):
    with start() as server:
        live = server.client.responses.create(input="die", background=True, stream=True)
        response_id = next(live).response.id
        server.process.kill()
        server.process.wait()
        live.close()
    api = other.client.responses
    assert api.retrieve(response_id).status in ("queued", "in_progress")
    with closing(sqlite3.connect(folder / FILE_NAME)) as db, db:  # This is a minute later.
        db.execute("UPDATE responses SET lease_until = lease_until - 60")
    *_, last = api.retrieve(response_id, stream=True, starting_after=0)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert api.cancel(response_id).status == "failed"
