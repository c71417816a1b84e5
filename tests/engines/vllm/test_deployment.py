"""One server as a large deployment runs it, on a vLLM whose internals have moved.

So all of this also goes by vLLM's public path. The other vLLM tests take the fast one.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models, moved
from tests.support.models import CAT, DOG, END_OF_TURN, force
from tests.support.server import ROOT, Server, events, refusal, wait_until

CONNECTOR = {
    "kv_connector": "EchoConnector",
    "kv_connector_module_path": "tests.support.plugins",
    "kv_role": "kv_both",
}
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}
STALL_TIMEOUT = 6
ADMITTED = 8

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = models.forget_end_of_turn(models.write_tiny(tmp_path_factory.mktemp("deployed")))
    # A min_p of 1 keeps only the likeliest token.
    defaults = {"do_sample": True, "min_p": 1.0, "no_repeat_ngram_size": 3}
    models.edit_json(folder / "generation_config.json", **defaults)
    flags = [
        *("--speculative-config", json.dumps(NGRAMS), "--scheduling-policy", "priority"),
        *("--kv-transfer-config", json.dumps(CONNECTOR), "--served-model-name", "deployed"),
        *("--max-num-seqs", 1, "--max-num-batched-tokens", 8, "--api-server-count", 2),
        *("--disable-log-stats", "--stall-timeout", STALL_TIMEOUT),
        *("--max-concurrent-requests", ADMITTED),
    ]
    env = {"CONNECTOR_LOG": str(folder / "connector.jsonl"), "PYTHONPATH": f"{ROOT}/server:{ROOT}"}
    with Server(folder, *flags, engine="vllm", command=moved.COMMAND, env=env) as server:
        server.model = "deployed"
        server.connector_log = folder / "connector.jsonl"
        yield server


def finished(server):
    return [json.loads(line) for line in server.connector_log.read_text().splitlines()]


def test_each_change_in_vllm_is_told_once(deployed):
    deployed.complete(max_tokens=1)
    told = [line for line in deployed.log.splitlines() if "internals have changed" in line]
    assert ["one front-end" in told[0], "public path" in told[1], len(told)] == [True, True, 2]


def test_public_path_streams_stops_and_scores(deployed):
    stream = deployed.complete(max_tokens=9, stream=True, **force(CAT))
    assert "".join(chunk.choices[0].text for chunk in stream) == " cat" * 9
    [ended] = deployed.complete(**force(END_OF_TURN)).choices
    assert (ended.text, ended.finish_reason) == ("", "stop")
    [scored] = deployed.complete(max_tokens=2, logprobs=1, **force(CAT)).choices
    assert scored.logprobs.tokens == [" cat", " cat"]


def test_public_path_refuses_before_the_stream_begins(deployed):
    reply = deployed.post_chat(stream=True, headers={"X-Data-Parallel-Rank": "7"})
    assert (reply.status_code, "data_parallel_rank 7" in reply.text) == (400, True)


def test_session_and_rank_are_named_only_when_the_body_overrides_the_session(deployed):
    headers = {"X-Session-Id": "talk", "X-Data-Parallel-Rank": "0"}
    replies = [deployed.post_chat(headers, **fields) for fields in ({}, {"session_id": "other"})]
    assert [reply.headers.get("x-endturn-ignored") for reply in replies] == [None, "X-Session-Id"]


def test_public_path_aborts_for_a_client_that_leaves(deployed):
    body = {"prompt": "Hi", "max_tokens": 8000, "request_id": "leaver", "stream": True}
    with deployed.open_post("/v1/completions", body | force(CAT)) as connection:
        assert b" 200 " in connection.recv(64)
    wait_until(lambda: "cmpl-leaver" in deployed.connector_log.read_text(), "vLLM has ended it")


def test_speculation_leaves_biases_bans_and_min_p(deployed):
    biased = {"logit_bias": {CAT: 100, DOG: 60}, "max_tokens": 4}
    assert deployed.complete(**biased).choices[0].text == " cat" * 4
    assert deployed.complete(**biased, bad_token_ids=[CAT]).choices[0].text == " dog" * 4
    greedy, by_default, hot = (
        deployed.complete(max_tokens=4, seed=1, **fields).choices[0].text
        for fields in ({}, {"temperature": 2}, {"temperature": 2, "min_p": 0})
    )
    assert greedy == by_default != hot


def test_speculation_bans_words_of_any_length(deployed):
    def text(*words):
        biased = {"logit_bias": {CAT: 100, DOG: 60}, "max_tokens": 12}
        return deployed.complete(**biased, bad_words=words).choices[0].text

    assert text("cat") == " dog" * 12
    # The repeats make the drafts run ahead, so the bans must read drafted tokens too.
    assert text("cat cat cat") == " cat cat dog" * 4


def test_bans_that_speculation_cannot_hold_are_refused_and_harm_nobody(deployed):
    too_many = deployed.post_chat(bad_words=[f"cat {number}" for number in range(65)])
    assert refusal(too_many) == (400, "invalid_value", "bad_words")
    assert "130 spellings" in too_many.text
    nothing_left = deployed.post_chat(bad_words=["cat cat"], allowed_token_ids=[CAT])
    assert refusal(nothing_left) == (400, "invalid_value", "bad_words")
    dead_end = deployed.post_chat(
        bad_words=["77"], structured_outputs={"regex": "77"}, max_tokens=4
    )
    assert dead_end.json()["error"]["code"] == "no_legal_token"
    assert deployed.complete(max_tokens=1, **force(CAT)).choices[0].text == " cat"


def test_speculation_takes_a_checkpoints_tiny_temperature_as_greedy(deployed):
    greedy, cold = (deployed.complete(max_tokens=3, temperature=t) for t in (0, 1e-6))
    assert cold.choices[0].text == greedy.choices[0].text
    reply = deployed.post_chat(temperature=0.001)
    assert refusal(reply) == (400, "unsupported_parameter", "temperature")


def test_what_speculation_cannot_apply_is_refused_or_logged(deployed):
    reply = deployed.post_chat(no_repeat_ngram_size=2)
    assert refusal(reply) == (400, "unsupported_parameter", "no_repeat_ngram_size")
    assert "The default no_repeat_ngram_size=3 is unused" in deployed.log
    assert "The default min_p" not in deployed.log


def test_long_prefill_without_statistics_is_no_stall(deployed):
    deployed.complete(max_tokens=1)  # From here on, the timeout is not extended.
    seconds, length = 0, 512
    while seconds <= STALL_TIMEOUT and length < 8192:  # However fast this machine is.
        length = min(2 * length, 8192)
        body = {"prompt": [length] * (length - 2), "max_tokens": 1}
        reply = deployed.http.post("/v1/completions", json=body)
        assert reply.status_code == 200, reply.text
        seconds = reply.elapsed.total_seconds()


def test_lowest_priority_is_served_first(deployed):
    def ask(priority):
        deployed.complete(max_tokens=1, priority=priority, request_id=f"waiter{priority}")

    body = {"prompt": "Hi", "max_tokens": 8000, "priority": -9, "stream": True, **force(CAT)}
    with ThreadPoolExecutor() as pool, deployed.open_post("/v1/completions", body) as blocker:
        assert b" 200 " in blocker.recv(64)
        for count, priority in enumerate((5, 1, 3), start=1):
            pool.submit(ask, priority)
            wait_until(
                lambda n=count: deployed.metric("vllm:num_requests_waiting") == n, "it waits"
            )
    waiters = [seen for seen in finished(deployed) if "waiter" in seen["request_id"]]
    assert [seen["priority"] for seen in waiters] == [1, 3, 5]


def test_fields_and_headers_reach_the_scheduler(deployed):
    reply = deployed.post_chat(
        headers={"X-Vllm-Priority": "-2", "X-Session-ID": "talk"},
        priority=4,
        request_id="job,7",
        vllm_xargs={"ngram_size": 30, "ids": [1, 2]},
        kv_transfer_params=TO_PREFILL,
    ).json()
    seen = reply["kv_transfer_params"]
    assert reply["id"] == "chatcmpl-job,7" == seen["request_id"].rpartition("-")[0]
    assert (seen["priority"], seen["session_id"]) == (-2, "talk")
    assert seen["extra_args"] == {"ngram_size": 30, "ids": [1, 2], "kv_transfer_params": TO_PREFILL}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "prompt"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("messages", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("completions", {"prompt": "Hi"}),
        ("responses", {"input": "Hi"}),
    ],
)
def test_kv_transfer_params_go_in_and_come_back(deployed, route, prompt, stream):
    body = {"max_tokens": 3, "stream": stream, "kv_transfer_params": TO_PREFILL, **prompt}
    reply = deployed.http.post(f"/v1/{route}", json=body)
    texts = [text for text in events(reply) if text != "[DONE]"] if stream else [reply.text]
    bodies = [each.get("response", each) for each in map(json.loads, texts)]
    returned = [each["kv_transfer_params"] for each in bodies if each.get("kv_transfer_params")]
    assert [each["received"] for each in returned] == [TO_PREFILL]


def refuse_with_blocks_held(server, block, **fields):
    """Return the status, once the connector has been told to free the block."""
    held = {"do_remote_prefill": True, "remote_block_ids": [[block]]}
    status = server.post_chat(kv_transfer_params=held, **fields).status_code

    def is_told():
        return server.connector_log.exists() and held in [s["received"] for s in finished(server)]

    wait_until(is_told, "the connector is told")
    return status


@pytest.mark.parametrize(
    ("block", "mistake"),
    [
        (70, {"min_tokens": 5}),
        (71, {"temperature": -1}),
        (72, {"temprature": 1}),
        (73, {"n": ADMITTED + 1}),
        (74, {"headers": {"X-Data-Parallel-Rank": "first"}}),
        (75, {"temperature": -1, "user": "x" * 10_000}),
    ],
)
def test_refused_request_frees_what_the_prefill_server_holds(deployed, block, mistake):
    assert refuse_with_blocks_held(deployed, block, **mistake) == 400


def test_request_to_a_full_server_frees_what_the_prefill_server_holds(deployed):
    body = {"prompt": "Hi", "max_tokens": 8000, "n": ADMITTED, "stream": True, **force(CAT)}
    with deployed.open_post("/v1/completions", body) as blocker:
        assert b" 200 " in blocker.recv(64)
        assert refuse_with_blocks_held(deployed, 76) == 429
    wait_until(lambda: deployed.metric("endturn_requests_running") == 0, "the blocker has ended")


@pytest.mark.parametrize(
    "fields",
    [
        {"vllm_xargs": {"kv_transfer_params": "text"}},
        {"vllm_xargs": {"endturn_bans": 1}},
        {"vllm_xargs": {"a": {"b": 1}}},
        {"kv_transfer_params": {"blocks": [2**64]}},
        {"kv_transfer_params": "text"},
        {"priority": 2**31},
        {"request_id": "a\nb"},
    ],
)
def test_value_that_could_harm_the_engine_is_refused(deployed, fields):
    status, code, param = refusal(deployed.post_chat(**fields))
    assert (status, code, param.partition(".")[0]) == (400, "invalid_value", *fields)
