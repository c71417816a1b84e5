"""No failure may pass for success."""

import pytest

from tests.http.load import outcome_of
from tests.support import faulty
from tests.support.faults import break_engine, completion, none_left, running
from tests.support.server import Server, refusal, wait_until


@pytest.fixture
def start(tiny_checkpoint, engine, tmp_path):
    def start(*flags):
        env = {"FAULT_FOLDER": str(tmp_path)}
        return Server(tiny_checkpoint, *flags, engine=engine, command=faulty.COMMAND, env=env)

    return start


def warmed(server):
    assert server.post_chat().status_code == 200
    return server


@pytest.mark.parametrize("how", ["die", pytest.param("freeze", marks=pytest.mark.slow)])
def test_broken_engine_fails_every_request_and_the_process(start, how, tmp_path):
    common = {"max_tokens": 8000, "ignore_eos": True, "stream": True}
    requests = [
        completion(8000),
        completion(8000, stream=False),
        ("/v1/responses", {"input": "Hi", **common}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], **common}),
    ]
    with start("--stall-timeout", 5) as server, running(warmed(server), *requests) as replies:
        processes = server.descendants()
        break_engine(server, how, tmp_path)
        probe = {"url": "/health_generate", "params": {"timeout_s": 0.5}}
        wait_until(lambda: server.http.get(**probe).status_code == 503, "the probe fails", 4)
        streamed, whole, responses, messages = (reply.result(timeout=30) for reply in replies)
        assert outcome_of(streamed.text)[1] == "engine_unavailable"
        assert refusal(whole) == (503, "engine_unavailable", None)
        assert ("no progress" in whole.text) == (how == "freeze")
        assert (
            "event: response.failed" in responses.text
            and "response.completed" not in responses.text
        )
        assert "event: error" in messages.text and "message_stop" not in messages.text
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(timeout=30) == 1
        assert none_left(processes)


@pytest.mark.slow
def test_sigterm_lets_open_requests_finish_within_the_grace_period(start, engine):
    length = 20 if engine == "vllm" else 150  # Without a GPU, its sampler is interpreted.
    requests = completion(length), completion(8000, n=8)
    with start("--shutdown-timeout", 12) as server, running(server, *requests) as (short, endless):
        processes = server.descendants()
        server.process.terminate()
        wait_until(lambda: server.http.get("/ready").status_code == 503, "it is not ready")
        assert server.http.get("/health").status_code == 200
        assert refusal(server.post_chat()) == (503, "shutting_down", None)
        assert outcome_of(short.result().text) == (" cat" * length, "length")
        assert outcome_of(endless.result().text)[1] == "shutting_down"
        assert server.process.wait(timeout=45) == 0
        assert none_left(processes)


@pytest.mark.slow
def test_nothing_outlives_a_killed_server(start):
    with start() as server:
        assert server.post_chat(structured_outputs={"choice": ["a"]}).status_code == 200
        processes = server.descendants()
        assert len(processes) >= 2
        server.process.kill()
        assert none_left(processes)


@pytest.mark.slow
def test_first_request_gets_time_to_compile(tiny_checkpoint, tmp_path):
    (tmp_path / "freeze").touch()
    env = {"FAULT_FOLDER": str(tmp_path)}
    with Server(tiny_checkpoint, "--stall-timeout", 0.4, command=faulty.COMMAND, env=env) as server:
        assert "no progress for 2 s" in server.post_chat().text
