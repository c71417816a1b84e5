"""The anthropic engine's requests and replies."""

import anthropic
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming

from tests.support.media import asking, film, part, tone
from tests.support.server import refusal
from tests.upstreams.conversation import (
    CALLS,
    CITY,
    HISTORY,
    IMAGE,
    PNG,
    SCHEMA,
    WEATHER,
    picture,
)
from tests.upstreams.upstream import HANG, KEY, anthropic_stream, block

STRICT = {"X-Endturn-On-Unsupported": "error"}
CLOSED = CITY | {"additionalProperties": False}
CACHED = {"cache_control": {"type": "ephemeral"}}
PREFILLED = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]


def text(words):
    return {"type": "text", "text": words}


def ask(server, **fields):
    return server.chat(temperature=None, **fields)


def test_answer_and_usage_come_back(to_anthropic, upstream):
    reply = ask(to_anthropic, max_tokens=None)
    [choice], usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == ("Hello", "stop")
    assert (usage.prompt_tokens, usage.completion_tokens) == (7, 3)
    assert usage.prompt_tokens_details.cached_tokens == 4
    [received] = upstream.received
    assert (received.path, received.headers["x-api-key"]) == ("/v1/messages", KEY)
    assert received.headers["anthropic-version"] and received.body["max_tokens"] == 4096


def test_history_becomes_a_system_prompt_and_turns(to_anthropic, upstream):
    to_anthropic.post_chat(messages=HISTORY)
    uses = [
        {"type": "tool_use", "id": id, "name": "weather", "input": {"city": city}}
        for id, city in (("a", "Oslo"), ("b", "Rome"))
    ]
    results = [
        {"type": "tool_result", "tool_use_id": id, "content": [text(words)]}
        for id, words in (("a", "Snow"), ("b", "Sun"))
    ]
    assert upstream.body["system"] == [text("Be brief.")]
    assert upstream.body["messages"] == [
        {"role": "user", "content": [text("Oslo or Rome?")]},
        {"role": "assistant", "content": [text("Let me look."), *uses]},
        {"role": "user", "content": results},
    ]


def test_audio_and_video_are_refused_by_place(to_anthropic, upstream):
    for given in part("audio", tone(0.1)), part("video", film(2)):
        reply = to_anthropic.post_chat(messages=asking("Hi", given))
        assert refusal(reply) == (400, "unsupported_parameter", "messages[0].content[1]")
    assert not upstream.received


def test_image_becomes_a_block(to_anthropic, upstream):
    to_anthropic.post_chat(messages=picture(IMAGE))
    source = {"type": "base64", "media_type": "image/png", "data": PNG}
    assert upstream.body["messages"][0]["content"][1] == {"type": "image", "source": source}


@pytest.mark.parametrize(
    ("fields", "name", "sent"),
    [
        (
            {},
            "tools",
            [
                {
                    "name": "weather",
                    "description": "Forecast",
                    "strict": True,
                    "input_schema": CLOSED,
                }
            ],
        ),
        ({"tool_choice": "none", "parallel_tool_calls": False}, "tool_choice", {"type": "none"}),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            "tool_choice",
            {"type": "any", "disable_parallel_tool_use": True},
        ),
        (
            {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
            "tool_choice",
            {"type": "tool", "name": "weather"},
        ),
        (
            {"response_format": SCHEMA, "reasoning_effort": "low"},
            "output_config",
            {"effort": "low", "format": {"type": "json_schema", "schema": CLOSED}},
        ),
        ({"reasoning_effort": "none"}, "thinking", {"type": "disabled"}),
        ({"enable_thinking": True}, "thinking", {"type": "adaptive", "display": "summarized"}),
        (
            {"messages": PREFILLED, "continue_final_message": True},
            "messages",
            [{"role": m["role"], "content": [text(m["content"])]} for m in PREFILLED],
        ),
    ],
)
def test_chat_field_is_carried(to_anthropic, upstream, fields, name, sent):
    assert to_anthropic.post_chat(tools=[WEATHER], **fields).status_code == 200
    assert upstream.body[name] == sent
    assert upstream.body.keys() <= MessageCreateParamsStreaming.__annotations__.keys()


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": PREFILLED}, "messages"),
        ({"messages": [picture(IMAGE)[0] | {"role": "system"}]}, "messages[0].content[1]"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"chat_template_kwargs": {"mood": "calm"}}, "chat_template_kwargs.mood"),
        ({"stop": ["END", "\n"]}, "stop"),
        ({"reasoning_effort": "minimal"}, "reasoning_effort"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_what_the_api_lacks_is_refused_by_name(to_anthropic, upstream, fields, name):
    assert refusal(to_anthropic.post_chat(STRICT, **fields)) == (400, "unsupported_parameter", name)
    assert not upstream.received


def test_text_prompt_is_refused(to_anthropic):
    response = to_anthropic.http.post("/v1/completions", json={"prompt": "Red fox"})
    assert refusal(response) == (400, "unsupported_parameter", "prompt")


def test_thinking_and_calls_are_put_together(to_anthropic, upstream):
    def use(index, id, *pieces):
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        return block(index, {"type": "tool_use", "id": id, "name": "weather", "input": {}}, *deltas)

    reasoning = {"type": "thinking_delta", "thinking": "Two cities."}
    events = [
        *block(0, {"type": "thinking", "thinking": ""}, reasoning),
        *use(1, "a", '{"city": ', '"Oslo"}'),
        *use(2, "b", '{"city": "Rome"}'),
    ]
    upstream.will(anthropic_stream(*events, stop_reason="tool_use"))
    [choice] = ask(to_anthropic, tools=[WEATHER]).choices
    assert [made.model_dump() for made in choice.message.tool_calls] == CALLS
    assert (choice.message.reasoning, choice.finish_reason) == ("Two cities.", "tool_calls")


@pytest.mark.parametrize(
    ("theirs", "sequence", "ours"),
    [
        ("stop_sequence", "END", "stop"),
        ("max_tokens", None, "length"),
        ("model_context_window_exceeded", None, "length"),
        ("refusal", None, "content_filter"),
    ],
)
def test_stop_reason_is_translated(to_anthropic, upstream, theirs, sequence, ours):
    upstream.will(anthropic_stream(stop_reason=theirs, stop_sequence=sequence))
    [choice] = ask(to_anthropic).choices
    assert (choice.finish_reason, choice.stop_reason) == (ours, sequence)


@pytest.mark.parametrize("reason", ["schema_enforcement_failed", None])
def test_answer_that_the_upstream_gave_up_on_is_an_error(to_anthropic, upstream, reason):
    upstream.will(anthropic_stream(stop_reason=reason))
    assert refusal(to_anthropic.post_chat()) == (502, "upstream_error", None)


def messages_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def test_paused_turn_is_an_answer_though_the_connection_stays_open(to_anthropic, upstream):
    upstream.will([*anthropic_stream(stop_reason="pause_turn"), HANG])
    message = messages_of(to_anthropic).create(model="large", messages=PREFILLED, max_tokens=9)
    usage = message.usage
    assert message.stop_reason == "pause_turn" and upstream.received[0].abandoned.wait(30)
    assert (usage.input_tokens, usage.cache_creation_input_tokens) == (2, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_signed_reasoning_is_sent_back_unchanged(to_anthropic, upstream, stream):
    signed = [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "eHl6"},
    ]
    deltas = [
        {"type": "thinking_delta", "thinking": "Hm."},
        {"type": "signature_delta", "signature": "c2ln"},
    ]
    events = [*block(0, {"type": "thinking", "thinking": ""}, *deltas), *block(1, signed[1])]
    upstream.will(anthropic_stream(*events, *block(2, text("Yes."))))
    sdk, fields, hi = messages_of(to_anthropic), {"model": "large", "max_tokens": 9}, PREFILLED[0]
    if stream:
        with sdk.stream(messages=[hi], **fields) as streamed:
            message = streamed.get_final_message()
    else:
        message = sdk.create(messages=[hi], **fields)
    sdk.create(messages=[hi, {"role": "assistant", "content": message.content}, hi], **fields)
    assert upstream.body["messages"][1]["content"] == [*signed, text("Yes.")]


def test_unsigned_reasoning_is_named(to_anthropic, upstream):
    response = to_anthropic.post_chat(
        messages=[*HISTORY[:2], HISTORY[2] | {"reasoning": "Hm"}, *HISTORY[3:]]
    )
    assert response.headers["x-endturn-ignored"] == "messages[].reasoning"


def test_hints_and_cache_marks_arrive_where_they_stood(to_anthropic, upstream):
    call = {"type": "tool_use", "id": "a", "name": "lamp", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("No.")], "is_error": True}
    body = {
        "system": [text("A") | CACHED, text("B\nC") | CACHED, text("D")],
        "messages": [
            {"role": "user", "content": [text("Hi")]},
            {"role": "assistant", "content": [text("So."), call | CACHED]},
            {"role": "user", "content": [result | CACHED]},
        ],
        "tools": [{"name": "lamp", "input_schema": CITY, "eager_input_streaming": True} | CACHED],
        "metadata": {"user_id": "u"},
        "speed": "fast",
        "service_tier": "standard_only",
    } | CACHED
    response = to_anthropic.http.post("/v1/messages", json=body)
    assert {name: upstream.body[name] for name in body} == body
    assert "x-endturn-ignored" not in response.headers


def test_chats_hints_are_translated_or_named(to_anthropic, upstream):
    messages = [{"role": "user", "content": [text("Book") | CACHED, text("Who?")]}]
    response = to_anthropic.post_chat(messages=messages, user="u", service_tier="flex")
    assert (upstream.body["messages"], upstream.body["metadata"]) == (messages, {"user_id": "u"})
    assert response.headers["x-endturn-ignored"] == "service_tier"


def test_history_from_another_model_is_made_acceptable(to_anthropic, upstream):
    def turn(arguments):
        call = {"id": "functions.lamp:0", "function": {"name": "lamp", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": " "}
        return [{"role": "assistant", "content": "\n\n", "tool_calls": [call]}, result]

    to_anthropic.post_chat(messages=[PREFILLED[0], *turn('{"room": "att'), *turn("[1]"), *turn("")])
    blocks = [each for turn in upstream.body["messages"][1:] for each in turn["content"]]
    calls, results = blocks[::2], blocks[1::2]
    inputs = [{"INVALID_JSON": '{"room": "att'}, {"INVALID_JSON": "[1]"}, {}]
    ids = ["functions_lamp_0", "functions_lamp_0_1", "functions_lamp_0_2"]
    assert [(call["id"], call["input"]) for call in calls] == list(zip(ids, inputs, strict=True))
    assert [(r["tool_use_id"], r["content"]) for r in results] == [(id, []) for id in ids]


def test_whitespace_that_ends_a_prefill_is_cut_and_named(to_anthropic, upstream):
    messages = [PREFILLED[0], {"role": "assistant", "content": "Well, "}]
    response = to_anthropic.post_chat(messages=messages, continue_final_message=True)
    assert upstream.body["messages"][1]["content"] == [text("Well,")]
    assert response.headers["x-endturn-ignored"] == "messages[1].content"


def test_bound_in_a_schema_is_described_and_named_or_under_strict_refused(to_anthropic, upstream):
    def post(strict):
        age = {"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 0}}}
        given = {"name": "ages", "schema": {"type": "array", "items": age}, "strict": strict}
        return to_anthropic.post_chat(response_format=SCHEMA | {"json_schema": given})

    assert post(False).headers["x-endturn-ignored"] == "response_format.minimum"
    assert upstream.body["output_config"]["format"]["schema"]["items"] == {
        "type": "object",
        "properties": {"minimum": {"type": "integer", "description": '{"minimum": 0}'}},
        "additionalProperties": False,
    }
    assert refusal(post(True)) == (400, "unsupported_parameter", "response_format")
