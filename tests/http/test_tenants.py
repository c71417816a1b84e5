"""A named key is a tenant: it has its own data, usage and share of the places."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import Server, refusal, wait_until

PLACES = 8
KEYS = "--named-api-key", "alice=key-a", "alice=key-a2", "bob=$BOB_KEY"
ALICE, ALICE_AGAIN, BOB = ({"Authorization": f"Bearer key-{end}"} for end in ("a", "a2", "b"))
OPTIONS = {"key": "operator", "env": {"BOB_KEY": "key-b"}}


@pytest.fixture(scope="module")
def shared(tiny_checkpoint):
    with Server(tiny_checkpoint, *KEYS, "--max-concurrent-requests", PLACES, **OPTIONS) as server:
        yield server


def check_that_each_key_sees_only_its_usage(server):
    def seen_by(headers):
        return server.http.get("/metrics", headers=headers).text

    assert server.post_chat(ALICE).status_code == 200
    wait_until(lambda: re.search(r"generated_tokens_total\{.*\} 1", seen_by(ALICE)), "it counts")
    before = seen_by(ALICE)
    assert server.post_chat(BOB, bobs_project=1).status_code == 200
    wait_until(lambda: 'key="bob"' in seen_by(BOB), "it counts")
    assert sorted(seen_by(ALICE).splitlines()) == sorted(before.splitlines())
    samples = [each for family in text_string_to_metric_families(before) for each in family.samples]
    assert {sample.labels.get("key") for sample in samples} == {"alice"}
    assert "endturn_key_generated_tokens_total" in {sample.name for sample in samples}
    everything = seen_by(server.headers)
    assert set(re.findall(r'\bkey="(\w+)"', everything)) == {"alice", "bob"}
    assert "bobs_project" in everything


def test_named_key_sees_only_its_own_usage(shared):
    check_that_each_key_sees_only_its_usage(shared)


@pytest.mark.slow
def test_named_key_sees_only_its_own_usage_on_several_front_ends(tiny_checkpoint):
    flags = *KEYS, "--api-server-count", 2, "--max-model-len", 512
    with Server(tiny_checkpoint, *flags, engine="vllm", **OPTIONS) as server:
        check_that_each_key_sees_only_its_usage(server)
        wait_until(lambda: server.metric("vllm:generation_tokens_total") == 2, "vLLM has counted")


@pytest.mark.parametrize("route", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
def test_only_a_plain_key_reaches_the_adapter_routes(shared, route):
    body = {"lora_name": "sql"}
    denied = shared.http.post(route, json=body, headers=ALICE)
    assert refusal(denied) == (403, "permission_denied", None)
    assert "--runtime-lora-dir" in shared.http.post(route, json=body).text


def test_data_belongs_to_the_name_whichever_secret_is_sent(shared):
    body = {"input": "Hi", "max_output_tokens": 16}
    path = (
        f"/v1/responses/{shared.http.post('/v1/responses', json=body, headers=ALICE).json()['id']}"
    )
    callers = ALICE, ALICE_AGAIN, BOB, shared.headers, {"Authorization": "Bearer $BOB_KEY"}
    statuses = [shared.http.get(path, headers=headers).status_code for headers in callers]
    assert statuses == [200, 200, 404, 404, 401]


def test_named_key_is_told_that_it_gets_no_load_report(shared):
    headers = shared.post_chat(ALICE | {"endpoint-load-metrics-format": "JSON"}).headers
    assert "endpoint-load-metrics" not in headers
    assert headers["x-endturn-ignored"] == "endpoint-load-metrics-format"


def test_key_has_its_share_while_another_holds_every_place(shared):
    body = {"prompt": "Red fox", "n": PLACES, "max_tokens": 8000, "ignore_eos": True}
    with shared.open_post("/v1/completions", body):
        wait_until(lambda: shared.metric("endturn_requests_running") == 1, "the places are taken")
        assert refusal(shared.post_chat()) == (429, "overloaded", None)
        loads = [shared.http.get("/load", headers=key).json() for key in (shared.headers, ALICE)]
        assert loads == [{"server_load": 1}, {"server_load": 0}]
        assert shared.post_chat(ALICE, n=PLACES // 2).status_code == 200
        assert shared.post_chat(ALICE, n=PLACES // 2 + 1).status_code == 429
    wait_until(lambda: shared.metric("endturn_requests_running") == 0, "the places are free")
    assert shared.post_chat(ALICE, n=PLACES).status_code == 200
