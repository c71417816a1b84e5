"""On each kind of upstream, a parameter is in the outgoing request or is refused by name."""

import pytest

from endturn.upstreams.anthropic.engine import ANTHROPIC_PARAMS
from endturn.upstreams.openai.profiles import OPENAI_PARAMS, VLLM_PARAMS
from tests.support.effects import EFFECTS
from tests.support.models import CAT, END_OF_TEXT, END_OF_TURN
from tests.support.server import refusal

SUPPORTED = {"openai": OPENAI_PARAMS, "vllm": VLLM_PARAMS, "anthropic": ANTHROPIC_PARAMS}
TEXT_ONLY = ("echo", "exclude_input_from_output", "suffix")
# Where the wire differs from the request.
ON_THE_WIRE = {
    "bad": {"bad_words": ["New York"]},
    "exclude_input_from_output": {"echo": True},
    "stop_token_ids": {"stop_token_ids": [CAT, END_OF_TEXT, END_OF_TURN]},
    "truncate_prompt_tokens": {"truncate_prompt_tokens": 3, "truncation_side": "left"},
    ("openai", "max_tokens"): {"max_completion_tokens": 3},
    ("anthropic", "stop"): {"stop_sequences": ["at c"]},
}


@pytest.mark.parametrize("name", EFFECTS)
@pytest.mark.parametrize("kind", SUPPORTED)
def test_parameter_is_forwarded_or_refused(request, upstream, kind, name):
    server, supported = request.getfixturevalue(f"to_{kind}"), SUPPORTED[kind]
    fields = {name: EFFECTS[name].value}
    if name == "top_logprobs" and name in supported:
        fields["logprobs"] = True
    if name in TEXT_ONLY and name in supported:
        response = server.http.post("/v1/completions", json={"prompt": "Red fox", **fields})
    else:
        response = server.post_chat({"X-Endturn-On-Unsupported": "error"}, **fields)

    if name in supported:
        expected = ON_THE_WIRE.get((kind, name)) or ON_THE_WIRE.get(name, fields)
        assert response.status_code == 200
        assert {key: upstream.body.get(key) for key in expected} == expected
    else:
        assert refusal(response) == (400, "unsupported_parameter", name)
        assert not upstream.received


@pytest.mark.parametrize("kind", SUPPORTED)
def test_server_lists_what_it_forwards(request, kind):
    listed = request.getfixturevalue(f"to_{kind}").http.get("/v1/parameters").json()["data"]
    assert {entry["name"] for entry in listed if entry["supported"]} == SUPPORTED[kind]


@pytest.mark.parametrize("kind", SUPPORTED)
def test_each_chat_of_a_batch_is_a_request_to_the_upstream(request, upstream, kind):
    chats = [[{"role": "user", "content": text}] for text in ("Oslo?", "Lima?")]
    server = request.getfixturevalue(f"to_{kind}")
    reply = server.http.post("/v1/chat/completions/batch", json={"messages": chats}).json()
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    assert len(upstream.received) == 2
    assert reply["usage"]["total_tokens"] == 2 * server.post_chat().json()["usage"]["total_tokens"]


def test_nothing_is_sent_that_was_not_asked_for(to_openai, upstream):
    to_openai.post_chat(max_tokens=None)
    assert upstream.body == {
        "model": "large",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_neutral_value_goes_where_the_upstream_takes_it(to_openai, upstream):
    assert to_openai.post_chat(top_p=1, top_k=0, echo=False, top_logprobs=0).status_code == 200
    assert upstream.body["top_p"] == 1
    assert upstream.body.keys().isdisjoint({"top_k", "echo", "top_logprobs"})


def test_warn_serves_the_request_without_the_parameter(to_anthropic, upstream):
    response = to_anthropic.post_chat({"X-Endturn-On-Unsupported": "warn"}, temperature=0)
    assert (response.status_code, response.headers["x-endturn-ignored"]) == (200, "temperature")
    assert "temperature" not in upstream.body


def test_minus_one_is_left_out(to_openai, upstream):
    assert "x-endturn-ignored" not in to_openai.post_chat(max_tokens=-1, seed=-1).headers
    assert upstream.body.keys().isdisjoint({"max_tokens", "max_completion_tokens", "seed"})


def test_no_limit_is_named_where_the_upstream_needs_one(to_anthropic, upstream):
    assert to_anthropic.post_chat(max_tokens=-1).headers["x-endturn-ignored"] == "max_tokens"
    assert upstream.body["max_tokens"] == 4096


def test_too_many_logprobs_never_reach_the_upstream(to_openai, upstream):
    response = to_openai.post_chat(n=128, max_tokens=8000, logprobs=True, top_logprobs=20)
    assert (refusal(response), upstream.received) == ((400, "limit_exceeded", "logprobs"), [])
