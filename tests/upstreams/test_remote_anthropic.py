"""The anthropic engine's requests and replies."""

import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming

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
from tests.upstreams.upstream import KEY, anthropic_stream, block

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
            [{"name": "weather", "description": "Forecast", "strict": True, "input_schema": CITY}],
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
            {"effort": "low", "format": {"type": "json_schema", "schema": CITY}},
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
        ({"reasoning_effort": "minimal"}, "reasoning_effort"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_what_the_api_lacks_is_refused_by_name(to_anthropic, upstream, fields, name):
    assert refusal(to_anthropic.post_chat(**fields)) == (400, "unsupported_parameter", name)
    assert not upstream.received


def test_text_prompt_is_refused(to_anthropic):
    response = to_anthropic.http.post("/v1/completions", json={"prompt": "Red fox"})
    assert refusal(response) == (400, "unsupported_parameter", "prompt")


def test_thinking_and_calls_are_put_together(to_anthropic, upstream):
    def use(index, id, *pieces):
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        return block(index, {"type": "tool_use", "id": id, "name": "weather", "input": {}}, *deltas)

    thought = {"type": "thinking_delta", "thinking": "Two cities."}
    events = [
        *block(0, {"type": "thinking", "thinking": ""}, thought),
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


@pytest.mark.parametrize("reason", ["pause_turn", "schema_enforcement_failed", None])
def test_answer_that_the_upstream_gave_up_on_is_an_error(to_anthropic, upstream, reason):
    upstream.will(anthropic_stream(stop_reason=reason))
    assert refusal(to_anthropic.post_chat()) == (502, "upstream_error", None)
