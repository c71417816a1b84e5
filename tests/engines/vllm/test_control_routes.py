"""vLLM's routes that control the engine, on a server with two front ends."""

import time

import httpx
import pytest

from tests.engines.vllm.test_group import front_ends
from tests.support.models import CAT, force, write_tiny
from tests.support.server import Server, refusal, wait_until

pytestmark = pytest.mark.slow

STALL_SECONDS = 2


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def server(tmp_path_factory, traces):
    # vLLM has decisions for this architecture.
    folder = write_tiny(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=64)
    flags = ["--api-server-count", 2, "--stall-timeout", STALL_SECONDS]
    flags += ["--profiler-config.profiler", "torch", "--profiler-config.torch_profiler_dir", traces]
    flags += ["--profiler-config.torch_profiler_with_stack", "false"]
    flags += ["--profiler-config.ignore_frontend", "true", "--enable-tokenizer-info-endpoint"]
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with Server(folder, *flags, engine="vllm", env=env) as server:
        wait_until(lambda: len(front_ends(server)) == 2, "both listen")
        yield server


def on_each_front_end(server):
    """Return the reply of each front end to one completion."""
    replies = []
    for other in front_ends(server):
        other.suspend()
        try:
            body = {"prompt": "Hi", "max_tokens": 1}
            replies.append(httpx.post(f"{server.url}/v1/completions", json=body, timeout=60))
        finally:
            other.resume()
    return replies


@pytest.mark.parametrize(("stop", "go"), [("/sleep?level=0", "/wake_up"), ("/pause", "/resume")])
def test_every_front_end_refuses_while_the_engine_rests(server, stop, go):
    server.http.post(stop).raise_for_status()
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert [refusal(r) for r in on_each_front_end(server)] == [(503, "engine_paused", None)] * 2
    server.http.post(go).raise_for_status()
    assert [reply.status_code for reply in on_each_front_end(server)] == [200, 200]


def test_frozen_request_is_no_stall_and_ends_whole(server):
    assert [reply.status_code for reply in on_each_front_end(server)] == [200, 200]
    server.http.get("/is_paused").raise_for_status()
    stream = server.complete(stream=True, max_tokens=250, **force(CAT))
    text = next(stream).choices[0].text
    server.http.post("/pause?mode=keep").raise_for_status()
    time.sleep(2 * STALL_SECONDS)
    assert server.metric("endturn_requests_running") == 1
    assert server.http.get("/health").status_code == 200
    server.http.post("/resume").raise_for_status()
    assert text + "".join(chunk.choices[0].text for chunk in stream) == " cat" * 250


def test_reset_empties_the_prefix_cache(server):
    def cached():
        return server.complete("A long text. " * 100).usage.prompt_tokens_details.cached_tokens

    cached()
    assert cached() > 0
    server.http.post("/reset_prefix_cache").raise_for_status()
    assert cached() == 0


def test_profile_is_written(server, traces):
    server.http.post("/start_profile").raise_for_status()
    server.complete(max_tokens=1)
    server.http.post("/stop_profile").raise_for_status()
    assert list(traces.glob("*.trace.json*"))


def test_body_of_a_control_route_reaches_vllm(server):
    server.http.post("/update_weight_version", json={"new_version": "7"}).raise_for_status()
    assert server.http.get("/weight_info").json() == {"weight_version": "7"}
    assert refusal(server.http.post("/collective_rpc", json={}))[:2] == (400, "invalid_value")
    assert "--weight-transfer-config" in server.http.post("/update_weights", json={}).text


def test_decision_is_served(server):
    question = {"type": "predicate", "instructions": "Is it about a cat?"}
    reply = server.http.post("/v1/decisions", json={"input": "It purrs.", "questions": [question]})
    assert reply.status_code == 200, reply.text
    assert 0 < reply.json()["answers"][0]["probability"] < 1


def test_tokenizer_and_server_describe_themselves(server):
    assert server.http.get("/tokenizer_info").json()["tokenizer_class"]
    assert server.model in server.http.get("/server_info").json()["vllm_config"]
