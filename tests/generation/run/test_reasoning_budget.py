"""Reasoning that would never end is closed at its budget, and the answer follows."""

import json

import anthropic
import pytest

from tests.support.gguf import convert, serve_gguf
from tests.support.models import CAT, END_OF_TURN, force
from tests.support.reasoning import SWITCH, write_thinker
from tests.support.server import Server

CLOSE = 4
DEFAULT_BUDGET, DEFAULT_COPIES = 5, 30
DEFAULTS = {
    "thinking_token_budget": DEFAULT_BUDGET,
    "repetition_detection": {"max_pattern_size": 4, "min_count": DEFAULT_COPIES},
    "max_tokens": -1,
}
# It thinks of cats for as long as it may, and ends its turn as soon as a grammar forbids them.
BROODING = {"logit_bias": {CAT: 100, END_OF_TURN: 50}, "max_tokens": 100}


@pytest.fixture(
    scope="module",
    params=[
        "transformers",
        *(pytest.param(e, marks=pytest.mark.slow) for e in ("llamacpp", "vllm")),
    ],
)
def thinker(request, tmp_path_factory):
    folder = write_thinker(tmp_path_factory.mktemp("thinker"))
    flags = ("--sampling-defaults", json.dumps(DEFAULTS))
    if request.param == "llamacpp":
        server = serve_gguf(convert(folder, folder / "thinker.gguf"), *flags)
    else:
        server = Server(folder, *flags, engine=request.param)
    with server:
        yield server


def cats(text):
    words = (text or "").split()
    assert set(words) <= {"cat"}
    return len(words)


@pytest.mark.parametrize("budget", [0, 1, 4])
def test_reasoning_is_closed_and_the_answer_follows(thinker, budget):
    fields = {"thinking_token_budget": budget, "return_token_ids": True, "n": 2, **force(CAT)}
    reply = thinker.chat(**fields, max_tokens=10)
    assert reply.usage.completion_tokens == 20
    for choice in reply.choices:
        answer = choice.token_ids[choice.token_ids.index(CLOSE) + 1 :]
        assert cats(getattr(choice.message, "reasoning", None)) == budget
        assert cats(choice.message.content) == len(answer) > 0


def test_stream_says_the_same(thinker):
    fields = {"thinking_token_budget": 3, **force(CAT)}
    whole = thinker.chat(**fields).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in thinker.chat(stream=True, **fields)]
    for name in ("reasoning", "content"):
        assert "".join(getattr(delta, name, None) or "" for delta in deltas) == getattr(whole, name)


def test_operators_budget_holds_until_a_request_replaces_it(thinker):
    def reasoning(**fields):
        return cats(
            thinker.chat(max_tokens=12, **fields, **force(CAT)).choices[0].message.reasoning
        )

    assert reasoning() == DEFAULT_BUDGET
    assert reasoning(thinking_token_budget=7) == reasoning(thinking_budget_tokens=7) == 7
    assert reasoning(thinking_token_budget=-1) == 12


def test_operators_loop_rule_ends_a_reply_that_has_no_limit(thinker):
    [choice] = thinker.complete(max_tokens=None, **force(CAT)).choices
    assert (cats(choice.text), choice.stop_reason) == (DEFAULT_COPIES, "repetition_detected")
    listed = {p["name"]: p["default"] for p in thinker.http.get("/v1/parameters").json()["data"]}
    assert listed["repetition_detection"]["min_count"] == DEFAULT_COPIES
    off = {"repetition_detection": {"max_pattern_size": 0}, "max_tokens": DEFAULT_COPIES + 2}
    assert cats(thinker.complete(**off, **force(CAT)).choices[0].text) == DEFAULT_COPIES + 2


def test_answer_without_reasoning_is_left_alone(thinker):
    fields = {"thinking_token_budget": 1, "enable_thinking": False, **force(CAT)}
    assert cats(thinker.chat(**fields).choices[0].message.content) == 8


def test_completion_has_the_marker_in_its_text(thinker):
    [choice] = thinker.complete(
        "Hi<think>", thinking_token_budget=2, skip_special_tokens=False, **force(CAT)
    ).choices
    reasoning, answer = choice.text.split("</think>")
    assert (cats(reasoning), cats(answer) > 0) == (2, True)


def test_schema_holds_after_the_cut(thinker):
    schema = {"name": "state", "schema": SWITCH["function"]["parameters"]}
    format = {"type": "json_schema", "json_schema": schema}
    [choice] = thinker.chat(response_format=format, **BROODING).choices
    assert (cats(choice.message.reasoning), choice.finish_reason) == (DEFAULT_BUDGET, "stop")
    assert json.loads(choice.message.content)["state"] in ("on", "off")


def test_forced_call_follows_the_cut(thinker):
    [choice] = thinker.chat(tools=[SWITCH], tool_choice="required", **BROODING).choices
    assert (cats(choice.message.reasoning), choice.finish_reason) == (DEFAULT_BUDGET, "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments)["state"] in ("on", "off")


def test_forced_marker_has_the_models_own_logprob(thinker):
    fields = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True, **force(CAT)}
    [choice] = thinker.chat(thinking_token_budget=2, **fields).choices
    scores = choice.logprobs.content
    assert len(scores) == len(choice.token_ids) == 8
    marker = scores[choice.token_ids.index(CLOSE)]
    assert marker.token == "</think>" and -20 < marker.logprob < -5  # One of 49,152, at random.


def test_anthropics_budget_is_the_same_one(thinker):
    client = anthropic.Anthropic(base_url=thinker.url, api_key="none", max_retries=0)
    reply = client.messages.with_raw_response.create(
        model=thinker.model,
        messages=[{"role": "user", "content": "Hi"}],
        max_tokens=8,
        thinking={"type": "enabled", "budget_tokens": 3},
        extra_body=force(CAT),
    )
    reasoning, answer = reply.parse().content
    assert (cats(reasoning.thinking), cats(answer.text) > 0) == (3, True)
    assert "x-endturn-ignored" not in reply.headers


@pytest.mark.slow
@pytest.mark.parametrize("thinker", ["vllm"], indirect=True)
def test_vllm_closes_unconstrained_reasoning_in_one_request(thinker):
    before = thinker.metric("vllm:prompt_tokens_total")
    used = thinker.chat(thinking_token_budget=2, **force(CAT)).usage.prompt_tokens
    assert thinker.metric("vllm:prompt_tokens_total") - before == used


def test_model_that_cannot_think_names_the_budget(transformers_server):
    reply = transformers_server.post_chat(thinking_token_budget=4)
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, "thinking_token_budget")
