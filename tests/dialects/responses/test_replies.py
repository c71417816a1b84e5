"""`/v1/responses`."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.dialects.responses.asking import STRICT, respond
from tests.dialects.weather import BUSY_TURN, CHAT_TOOL, RESPONSES_TOOL
from tests.support.models import CAT, force
from tests.support.openapi import violations
from tests.support.scripted import say
from tests.support.server import events, refusal
from tests.support.shared import needs_shared


@pytest.mark.parametrize("stream", [False, True])
def test_answer_stops_at_the_end_of_the_turn(server, stream):
    response = respond(server, stream, input="What is the capital of France?", temperature=0)
    assert (response.output_text, response.status) == (
        "The capital of France is Paris.",
        "completed",
    )
    assert (response.usage.output_tokens, response.temperature) == (8, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_answer_that_reaches_its_limit_is_incomplete(transformers_server, stream):
    fields = {"max_output_tokens": 2, "top_logprobs": 1, "extra_body": force(CAT)}
    response = respond(transformers_server, stream, input="Hi", **fields)
    assert (response.output_text, response.incomplete_details.reason) == (
        " cat cat",
        "max_output_tokens",
    )
    assert [entry.token for entry in response.output[0].content[0].logprobs] == [" cat", " cat"]


@pytest.mark.parametrize("stream", [False, True])
def test_thought_remark_and_calls_are_items_of_their_own(scripted, stream):
    response = respond(scripted, stream, input=say(BUSY_TURN), tools=[RESPONSES_TOOL])
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Hm.", "Let me look.")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Paris", "Madrid"]
    assert response.usage.output_tokens_details.reasoning_tokens > 0


def test_output_sent_back_makes_the_same_prompt_as_in_chat(scripted):
    first = respond(scripted, False, input=say(BUSY_TURN), tools=[RESPONSES_TOOL])
    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "sunny"} for c in calls
    ]
    items = [{"role": "user", "content": say(BUSY_TURN)}, *first.output, *results]
    second = respond(scripted, False, input=items, instructions="Be brief.", tools=[RESPONSES_TOOL])

    turn = scripted.chat(say(BUSY_TURN), tools=[CHAT_TOOL], max_tokens=200).choices[0].message
    messages = [
        {"role": "system", "content": "Be brief."},
        items[0],
        turn,
        *({"role": "tool", "tool_call_id": c.id, "content": "sunny"} for c in turn.tool_calls),
    ]
    assert (
        second.usage.input_tokens == scripted.chat(messages, tools=[CHAT_TOOL]).usage.prompt_tokens
    )


def test_sdk_parses_a_text_format(transformers_server):
    class City(BaseModel):
        name: Literal["Paris"]

    server = transformers_server
    parsed = server.client.responses.parse(
        model=server.model, input="Hi", text_format=City, temperature=0
    )
    assert parsed.output_parsed == City(name="Paris")


def test_stored_prompt_is_refused_even_when_warning(transformers_server):
    headers = {"X-Endturn-On-Unsupported": "warn"}
    body = {"input": "Hi", "prompt": {"id": "p"}}
    reply = transformers_server.http.post("/v1/responses", json=body, headers=headers)
    assert refusal(reply) == (400, "unsupported_parameter", "prompt")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True, "store": False}, "background"),
        ({"n": 2}, "n"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"input": " word" * 9000}, "input"),
    ],
)
def test_errors_name_this_dialects_fields(transformers_server, fields, param):
    reply = transformers_server.http.post(
        "/v1/responses", json={"input": "Hi", **fields}, headers=STRICT
    )
    assert refusal(reply)[::2] == (400, param)


@needs_shared
@pytest.mark.parametrize("limit", [4, 200])
def test_replies_and_events_fit_openais_schema(scripted, limit):
    body = {"input": say(BUSY_TURN), "tools": [RESPONSES_TOOL], "max_output_tokens": limit}
    assert violations("Response", scripted.http.post("/v1/responses", json=body).json()) == []
    streamed = events(scripted.http.post("/v1/responses", json=body | {"stream": True}))
    streamed = [json.loads(event) for event in streamed]
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    assert [v for event in streamed for v in violations("ResponseStreamEvent", event)] == []


def test_input_tokens_are_what_a_response_would_use(scripted):
    fields = {"input": say("Hi"), "instructions": "Be brief.", "tools": [RESPONSES_TOOL]}
    counted = scripted.client.responses.input_tokens.count(model=scripted.model, **fields)
    assert counted.object == "response.input_tokens"
    assert counted.input_tokens == respond(scripted, False, **fields).usage.input_tokens


@pytest.mark.parametrize(("prewarm", "named"), [(True, "prompt_cache_options"), (False, None)])
def test_hint_that_asks_for_no_answer_is_named(transformers_server, prewarm, named):
    body = {"input": "Hi", "max_output_tokens": 1, "prompt_cache_options": {"prewarm": prewarm}}
    reply = transformers_server.http.post("/v1/responses", json=body)
    assert reply.headers.get("x-endturn-ignored") == named
