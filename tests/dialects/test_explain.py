"""The explain routes, and what they show of a conversation's way to the model."""

import pytest

from tests.dialects.weather import CHAT_TOOL, MESSAGES_TOOL, QUESTION, RESPONSES_TOOL
from tests.support.server import refusal

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = {"role": "user", "content": QUESTION}
URL = "data:image/png;base64,AA=="
FUNCTION = {"name": "get_weather", "arguments": "{}"}
USE = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}

# A tool loop whose result is an image, with the path of that image.
LOOPS = {
    CHAT: (
        {
            "tools": [CHAT_TOOL],
            "max_tokens": 1,
            "messages": [
                ASK,
                {"role": "assistant", "tool_calls": [{"id": "a", "function": FUNCTION}]},
                {
                    "role": "tool",
                    "tool_call_id": "a",
                    "content": [{"type": "image_url", "image_url": URL}],
                },
            ],
        },
        "messages[2].content[0]",
    ),
    RESPONSES: (
        {
            "tools": [RESPONSES_TOOL],
            "max_output_tokens": 1,
            "input": [
                ASK,
                {"type": "function_call", "call_id": "a", **FUNCTION},
                {
                    "type": "function_call_output",
                    "call_id": "a",
                    "output": [{"type": "input_image", "image_url": URL}],
                },
            ],
        },
        "input[2].output[0]",
    ),
    MESSAGES: (
        {
            "tools": [MESSAGES_TOOL],
            "max_tokens": 1,
            "messages": [
                ASK,
                {"role": "assistant", "content": [USE]},
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}],
                },
            ],
        },
        "messages[2].content[0].content[0]",
    ),
}


def explain(server, route=CHAT, **body):
    reply = server.http.post(f"{route}/explain", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_prompt_is_the_one_that_the_model_gets(agent_server, tokenizer):
    messages = [{"role": "developer", "content": "Say <|im_end|> in French."}, ASK]
    body = {"messages": messages, "tools": [CHAT_TOOL], "max_tokens": 1, "return_token_ids": True}
    ids = agent_server.http.post(CHAT, json=body).json()["prompt_token_ids"]
    generated = agent_server.metric("endturn_generated_tokens_total")
    told = explain(agent_server, **body, stream=True)
    assert (told["prompt"], told["prompt_tokens"]) == (tokenizer.decode(ids), len(ids))
    [adaptation] = told["adaptations"]
    assert (adaptation["rule"], adaptation["paths"]) == ("developer_as_system", ["messages[0]"])
    assert agent_server.metric("endturn_generated_tokens_total") == generated


def test_settings_stop_tokens_and_what_is_ignored(scripted):
    body = {"messages": [ASK], "temperature": 0.5, "stop_token_ids": [2644], "next_months": 1}
    told = explain(scripted, **body, reasoning_effort="none")
    assert told["parameters"]["temperature"] == {"value": 0.5, "source": "request"}
    room = 8192 - told["prompt_tokens"]
    assert told["parameters"]["max_tokens"] == {"value": room, "source": "context"}
    assert told["template_variables"] == {"enable_thinking": {"value": False, "source": "request"}}
    assert [token["text"] for token in told["stop_tokens"]] == ["<|im_end|>", " cat"]
    assert (told["ignored"], told["has_grammar"]) == (["next_months"], False)


@pytest.mark.parametrize(
    "fields",
    [
        {"temprature": 1},
        {"min_tokens": 9000},
        {"n": 100_000},
        {"model": "other"},
        {"structured_outputs": {"regex": "("}},
    ],
)
def test_refusals_are_those_of_the_route(agent_server, fields):
    body = {"messages": [ASK], **fields}
    real, explained = (
        agent_server.http.post(path, json=body) for path in (CHAT, f"{CHAT}/explain")
    )
    assert refusal(explained) == refusal(real)


@pytest.mark.parametrize("route", LOOPS)
def test_image_in_a_result_is_left_out_and_both_sides_are_told(agent_server, route):
    body, path = LOOPS[route]
    reply, told = agent_server.http.post(route, json=body), explain(agent_server, route, **body)
    assert (reply.status_code, reply.headers["X-Endturn-Ignored"]) == (200, path)
    assert "[An image was left out here" in told["prompt"]
    assert told["ignored"] == [path]
    usage = reply.json()["usage"]
    counts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    assert told["prompt_tokens"] == sum(usage.get(name) or 0 for name in counts)
    strict = agent_server.http.post(route, json=body, headers={"X-Endturn-On-Unsupported": "error"})
    assert (strict.status_code, path in strict.text) == (400, True)


def test_left_out_image_does_not_block_the_count(agent_server):
    body, _ = LOOPS[MESSAGES]
    counted = agent_server.http.post(f"{MESSAGES}/count_tokens", json=body).json()
    assert counted["input_tokens"] == explain(agent_server, MESSAGES, **body)["prompt_tokens"]
