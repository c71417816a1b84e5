"""No request may hurt another."""

import asyncio
import contextlib
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.http.conftest import ADMITTED
from tests.http.load import long_stream, outcome_of, run_all, wait_until_idle
from tests.support.server import refusal, wait_until

MIB = 2**20
POST, KEY = b"POST /v1/completions HTTP/1.1\r\n", b"x-api-key: sk-second-key\r\n"


def resident(server):
    return psutil.Process(server.process.pid).memory_info().rss


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def schema_format(properties):
    schema = {"type": "object", "properties": properties}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (lambda: {"user": "x" * 33 * MIB}, (413, "limit_exceeded", None)),
        (lambda: {"metadata": [[]] * 10**6}, (413, "limit_exceeded", None)),
        (lambda: {"metadata": nested(64)}, (400, "limit_exceeded", "metadata")),
        (lambda: {"metadata": nested(500)}, (400, "limit_exceeded", None)),
        (
            lambda: {"messages": [{"role": "user", "content": "a"}] * 100_000},
            (400, "limit_exceeded", "messages"),
        ),
        (
            lambda: {"messages": [{"role": "user", "content": "word " * 6 * MIB}]},
            (400, "context_length_exceeded", "messages"),
        ),
        (lambda: {"n": ADMITTED + 1}, (400, "limit_exceeded", "n")),
        (lambda: {"stop": [f"s{i}" for i in range(65)]}, (400, "limit_exceeded", "stop")),
        (
            lambda: schema_format({"a": {"title": "x" * MIB}}),
            (400, "limit_exceeded", "response_format"),
        ),
    ],
)
def test_request_past_a_limit_is_refused_in_bounded_memory(guarded, fields, expected):
    before = resident(guarded)
    assert refusal(guarded.post_chat(**fields())) == expected
    assert resident(guarded) - before < 300 * MIB


@pytest.mark.parametrize("mistake", [{"n": 0}, {"pad_id": 1}])
def test_refused_bodies_do_not_pile_up(guarded, mistake):
    before = resident(guarded)
    for _ in range(16):
        assert guarded.post_chat(user="x" * 30 * MIB, **mistake).status_code == 400
    assert resident(guarded) - before < 200 * MIB


def test_request_just_inside_the_limits_is_served(guarded):
    fields = {"metadata": nested(63), "n": ADMITTED, "stop": [f"s{i}" for i in range(64)]}
    assert guarded.post_chat(**fields, user="x" * 31 * MIB).status_code == 200


def test_flood_of_prompt_logprobs_is_refused(guarded):
    body = {"prompt": [[5] * 8000] * 8, "echo": True, "logprobs": 20}
    assert refusal(guarded.http.post("/v1/completions", json=body)) == (
        400,
        "limit_exceeded",
        "echo",
    )


def test_chunked_body_is_limited_too(guarded):
    reply = guarded.http.post("/v1/completions", content=(b" " * MIB for _ in range(33)))
    assert refusal(reply) == (413, "limit_exceeded", None)


def test_bodies_in_flight_are_bounded(guarded):
    with guarded.connect() as hog:
        hog.sendall(POST + KEY + b"Content-Length: %d\r\n\r\n" % (31 * MIB) + b" " * 30 * MIB)
        assert refusal(guarded.post_chat(user="x" * 25 * MIB)) == (429, "overloaded", None)
    wait_until(lambda: guarded.post_chat(user="x" * 25 * MIB).status_code == 200, "it is released")


def test_slow_schema_meets_its_deadline_while_others_are_served(guarded):
    slow = schema_format({f"p{i}": {"type": "string"} for i in range(5000)})
    with ThreadPoolExecutor() as pool:
        pending, served = pool.submit(guarded.post_chat, **slow), 0
        while not pending.done():
            assert guarded.post_chat(max_tokens=1).status_code == 200
            served += 1
    assert "took over 2 s to compile" in pending.result().json()["error"]["message"]
    assert served > 2


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        POST + b"Host:",
        POST + KEY + b'Content-Length: 99\r\n\r\n{"pro',
        POST + b"Content-Length: 99\r\n\r\n{",
    ],
)
def test_client_that_sends_half_a_request_is_dropped(guarded, sent):
    with guarded.connect() as connection, contextlib.suppress(ConnectionResetError):
        connection.sendall(sent)
        connection.settimeout(20)  # A server that holds on fails the test here.
        while reply := connection.recv(4096):
            assert b" 200 " not in reply
    assert guarded.post_chat().status_code == 200


@pytest.mark.parametrize("padding", [0, 100_000])
def test_client_that_leaves_before_a_whole_answer_ends_it(guarded, padding):
    dropped = guarded.metric("endturn_requests_dropped_total")
    body = long_stream(8000) | {"stream": False, "user": "x" * padding}
    with guarded.open_post("/v1/completions", body):
        wait_until(lambda: guarded.metric("endturn_requests_running") == 1, "it runs")
    wait_until_idle(guarded)
    assert guarded.metric("endturn_requests_dropped_total") == dropped + 1


def test_client_that_never_reads_is_dropped(guarded):
    dropped = guarded.metric("endturn_requests_dropped_total")
    with guarded.open_post("/v1/completions", long_stream(8000) | {"n": 4, "logprobs": 20}) as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(
            lambda: guarded.metric("endturn_requests_dropped_total") > dropped, "it is dropped", 60
        )
        wait_until_idle(guarded)


@pytest.mark.parametrize("stream", [True, False])
def test_overload_gives_each_request_a_whole_answer_or_a_429(guarded, stream):
    async def ask(session):
        async with session.post(
            "/v1/completions", json=long_stream(40) | {"stream": stream}
        ) as reply:
            if reply.status != 200:
                return reply.status, reply.headers["Retry-After"]
            if stream:
                return outcome_of(await reply.text())
            [choice] = (await reply.json())["choices"]
            return choice["text"], choice["finish_reason"]

    outcomes = run_all(guarded, [ask] * 10 * ADMITTED)
    assert set(outcomes) == {(" cat" * 40, "length"), (429, "1")}
    assert outcomes.count((429, "1")) <= 9 * ADMITTED


@pytest.mark.slow
def test_dropped_streams_are_all_counted_and_leak_nothing(guarded):
    chance = random.Random(0)

    def drop_streams(count):
        async def client(session):
            for _ in range(count // 4):
                async with session.post("/v1/completions", json=long_stream(8000)) as reply:
                    assert reply.status == 200
                    await asyncio.sleep(chance.random() / 50)
                    reply.close()

        run_all(guarded, [client] * 4)
        wait_until_idle(guarded)

    drop_streams(100)
    dropped, before = guarded.metric("endturn_requests_dropped_total"), resident(guarded)
    drop_streams(2000)
    assert guarded.metric("endturn_requests_dropped_total") == dropped + 2000
    assert resident(guarded) < 1.05 * before
