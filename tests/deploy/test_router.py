"""The committed nginx config: where it sends a request, and what it does when a replica fails."""

import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import httpx
import pytest

from endturn.http.settings import MIB, Limits
from tests.deploy.files import DOCKER, load
from tests.deploy.programs import rewrite, run
from tests.deploy.recorder import Recorder
from tests.deploy.router import nginx, nginx_command, vllm_router
from tests.support.models import CAT, force
from tests.support.server import Server, events, free_port, refusal, wait_until

pytestmark = pytest.mark.slow

TOKENS = 32
CLIENTS = 6
BODY = {"max_tokens": TOKENS, **force(CAT)}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
NUMBERS = itertools.count()
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
STORING = [RESPONSES, "/v1/conversations/conv_1/items", "/v1/batches"]
# Text that would mislead a pattern that did not follow JSON's strings.
PIECES = [*'"\\[]{},\n ж', '"role":"user","content":"x"', '"conversation":"a"', "word"]


@pytest.fixture
def replicas():
    with Recorder() as first, Recorder() as second:
        yield first, second


@pytest.fixture
def router(replicas):
    with nginx([each.url for each in replicas]) as url, httpx.Client(base_url=url) as http:
        yield http


def replica_of(reply):
    return reply.raise_for_status().headers["X-Replica"]


def chat(*texts):
    return {"messages": [{"role": "user", "content": text} for text in texts]}


def test_requests_and_replies_pass_unchanged(router, replicas):
    body = b'{ "messages": 7, "temprature": 1.00, "seed": 18446744073709551616, "a": 1, "a": 2'
    sent = {"Authorization": "Bearer a", "x-api-key": "b", "traceparent": "c", "Origin": "d"}
    sent |= {"X-Endturn-On-Unsupported": "warn", "Host": "example.test:81"}
    returned = {
        "X-Endturn-Ignored": "x" * 8000,
        "x-ratelimit-limit-tokens": "9",
        "Retry-After": "1",
    }
    for replica in replicas:
        replica.status, replica.reply_headers = 429, returned
    paths = [CHAT, "/v1/messages?beta=true", "/v1/audio/transcriptions", "/v1/files", *STORING]
    for path in paths:
        reply = router.post(path, content=body, headers=sent)
        assert (reply.status_code, {name: reply.headers[name] for name in returned}) == (
            429,
            returned,
        )
    seen = [request for replica in replicas for request in replica.requests]
    assert sorted(path for path, _, _ in seen) == sorted(paths)
    for _, headers, content in seen:
        assert ({name: headers[name] for name in sent}, content) == (sent, body)


@pytest.mark.parametrize(
    ("path", "size"), [(CHAT, Limits().max_body_bytes), ("/v1/files", Limits().max_body_bytes + 1)]
)
def test_large_bodies_arrive_whole(router, replicas, path, size):
    assert router.post(path, content=b" " * size, timeout=60).status_code == 200
    assert [len(body) for replica in replicas for *_, body in replica.requests] == [size]


@pytest.mark.parametrize("parts", [False, True])
@pytest.mark.parametrize(
    "spelling", [{}, {"separators": (",", ":")}, {"indent": 4, "sort_keys": 1}]
)
def test_conversations_spread_and_each_stays_on_its_replica(router, spelling, parts):
    rng, homes = random.Random(0), []

    def message(role):
        text = "".join(rng.choices(PIECES, k=30))
        content = [{"type": "text", "text": text}] if parts else text
        return {"role": role, "name": "someone", "content": content}

    system = message("system")
    for _ in range(40):
        history, visited = [system], set()
        for _ in range(5):
            history.append(message("user"))
            body = json.dumps({"seed": rng.random(), "messages": history}, **spelling)
            visited.add(replica_of(router.post(CHAT, content=body)))
            history.append(message("assistant"))
        [home] = visited
        homes.append(home)
    assert 5 <= homes.count(homes[0]) <= 35


@pytest.mark.parametrize(
    "naming",
    [
        *(
            lambda name, header=header: ({header: name}, chat("The same for all"))
            for header in ("X-Session-Id", "session-id", "x-claude-code-session-id")
        ),
        lambda name: ({"session-id": "parent", "thread-id": name}, chat("The same for all")),
        lambda name: ({}, {"conversation": name, **chat(str(next(NUMBERS)))}),
        lambda name: ({}, {"conversation": {"id": name}, **chat(str(next(NUMBERS)))}),
    ],
)
def test_an_id_outranks_the_opening(router, naming):
    def visit(name):
        headers, body = naming(name)
        return replica_of(router.post(RESPONSES, json=body, headers=headers))

    visited = [{visit(f"conv_{number}") for _ in range(4)} for number in range(30)]
    assert {len(each) for each in visited} == {1}
    assert len(set.union(*visited)) == 2


def test_previous_response_id_leads_to_the_replica_that_made_it(router):
    visited = []
    for _ in range(30):
        previous, homes = None, set()
        for _ in range(4):
            body = {"input": chat(str(next(NUMBERS)))["messages"], "previous_response_id": previous}
            reply = router.post(RESPONSES, json=body)
            previous = reply.headers["X-Endturn-Response-Id"]
            homes.add(replica_of(reply))
        visited.append(homes)
    assert {len(each) for each in visited} == {1}
    assert len(set.union(*visited)) == 2


@pytest.mark.parametrize("piece", ['"content":[', '"content":"\\"', '"role":"user",', '"\\'])
def test_repetitive_body_does_not_stall_the_router(router, piece):
    """A search that started again at each piece would take hours."""
    body = piece * (7 * MIB // len(piece))
    assert router.post(CHAT, content=body, timeout=60).status_code == 200


def test_popular_opening_spills_over_and_nothing_is_refused(replicas):
    def received():
        return [len(replica.requests) for replica in replicas]

    for replica in replicas:
        replica.may_answer.clear()
    urls, fewer = [each.url for each in replicas], {"max_conns=256": "max_conns=2"}
    with nginx(urls, replica_changes=fewer) as url, ThreadPoolExecutor(8) as pool:
        replies, shares = [], []
        for count in range(1, 9):
            replies.append(pool.submit(httpx.post, url + CHAT, json=chat("Hi"), timeout=60))
            wait_until(lambda count=count: sum(received()) == count, "the request arrives")
            shares.append(sorted(received()))
        for replica in replicas:
            replica.may_answer.set()
        assert [reply.result().status_code for reply in replies] == [200] * 8
    assert (shares[1], shares[3]) == ([0, 2], [2, 2])


@pytest.mark.parametrize("path", [CHAT, *STORING])
def test_request_goes_round_a_replica_that_is_draining_or_down(replicas, path):
    draining, serving = replicas
    draining.status = 503
    for other in draining.url, f"http://127.0.0.1:{free_port()}":
        serving.requests.clear()
        bodies = [json.dumps(chat(str(number))).encode() for number in range(20)]
        with nginx([other, serving.url]) as url, httpx.Client(base_url=url) as http:
            assert {replica_of(http.post(path, content=body)) for body in bodies} == {serving.url}
        assert [body for *_, body in serving.requests] == bodies
    assert draining.requests


@pytest.mark.parametrize("path", [*STORING, "/v1/files"])
def test_request_that_a_dying_replica_may_have_stored_is_not_repeated(router, replicas, path):
    for replica in replicas:
        replica.status = None
    assert router.post(path, json=chat("Hi")).status_code == 502
    assert sum(len(replica.requests) for replica in replicas) == 1


def test_write_that_met_an_outage_of_the_database_is_not_repeated(router, replicas):
    for replica in replicas:
        replica.status, replica.reply_headers = 503, {"X-Endturn-Error-Code": "store_unavailable"}
    assert refusal(router.post("/v1/batches", json={})) == (503, "store_unavailable", None)
    assert sum(len(replica.requests) for replica in replicas) == 1


def test_reload_is_refused_since_it_would_reach_one_replica(router, replicas):
    assert refusal(router.post("/admin/reload")) == (404, "route_not_found", None)
    assert [replica.requests for replica in replicas] == [[], []]


def test_nginx_accepts_the_replicas_of_the_compose_file():
    replicas = load(DOCKER / "compose.yaml")["configs"]["replicas"]["content"]
    config = rewrite(DOCKER / "nginx.conf", {"listen 8080": f"listen 127.0.0.1:{free_port()}"})
    with nginx_command(config, replicas) as command:
        run(*command, "-t")


def test_vllm_router_changes_requests_as_the_guide_says(replicas):
    """When a release no longer does, it may be the better router."""
    replica, key = replicas[0], {"Authorization": "Bearer a"}
    tool = {"type": "function", "function": {"name": "f", "parameters": {}, "strict": True}}
    body = chat("Hi") | {"tools": [tool], "structured_outputs": {"regx": "a"}}
    with vllm_router([replica.url]) as url, httpx.Client(base_url=url, headers=key) as http:
        http.post(CHAT, json=body)
        passed = json.loads(replica.requests[-1][2])
        assert "strict" not in passed["tools"][0]["function"]
        assert (passed["structured_outputs"], passed["skip_special_tokens"]) == ({}, True)
        for path in RESPONSES, "/v1/messages":
            http.post(path, json=body)
            assert "Authorization" not in replica.requests[-1][1]
        assert http.post("/v1/files", files={"file": b"a"}).status_code == 400
        assert httpx.post(f"{url}/remove_worker", params={"url": replica.url}).status_code == 200


def ask_until(done, url, stream):
    """There are no retries here, so any that happen are nginx's."""
    with httpx.Client(base_url=url, timeout=180) as http:
        while not done.is_set():
            messages = [{"role": "user", "content": f"Hi {next(NUMBERS)}"}]
            body = BODY | {"messages": messages, "stream": stream}
            reply = http.post("/v1/chat/completions", json=body)
            assert reply.status_code == 200, reply.text
            if stream:
                *chunks, last = events(reply)
                assert last == "[DONE]"
                parts = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
            else:
                parts = [reply.json()["choices"][0]["message"]]
            assert "".join(part.get("content") or "" for part in parts).split() == ["cat"] * TOKENS


def test_rolling_restart_under_load_loses_no_request(tiny_checkpoint):
    done = Event()

    with ExitStack() as stack:

        def start(port):
            return stack.enter_context(Server(tiny_checkpoint, "--port", port, env=ONE_THREAD))

        def wait_until_busy(replica):
            def is_busy():
                for client in clients:
                    if client.done():
                        client.result()
                finished = replica.metric("endturn_finish_reasons_total", default=0)
                return finished >= CLIENTS and replica.metric("endturn_requests_running")

            wait_until(is_busy, "the replica has its share of the load", timeout=120)

        replicas = [start(0), start(0)]
        with nginx([each.url for each in replicas]) as url, ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(ask_until, done, url, i % 2 == 0) for i in range(CLIENTS)]
            try:
                for old in replicas:
                    wait_until_busy(old)
                    old.process.terminate()
                    assert old.process.wait(timeout=60) == 0
                    wait_until_busy(start(httpx.URL(old.url).port))
            finally:
                done.set()
            for client in clients:
                client.result()

        # The clients never saw these.
        assert any('"error":"shutting_down"' in old.log for old in replicas)
