"""`/v1/messages`, through Anthropic's SDK."""

import json

import anthropic
import pytest

from tests.dialects.weather import BUSY_TURN, MESSAGES_TOOL, SCHEMA
from tests.support.models import CAT, force
from tests.support.scripted import say


def sdk(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def send(server, content, stream=False, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    extra = {"temperature": 0, **fields.pop("extra_body", {})}
    fields = {"model": server.model, "max_tokens": 200, "messages": messages, **fields}
    if not stream:
        return sdk(server).create(**fields, extra_body=extra)
    with sdk(server).stream(**fields, extra_body=extra) as streamed:
        return streamed.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("The capital of France is Paris.", "end_turn", None)),
        ({"max_tokens": 2}, ("The capital", "max_tokens", None)),
        ({"stop_sequences": [" of"]}, ("The capital", "stop_sequence", " of")),
        ({"stop_sequences": ["The"]}, ("", "stop_sequence", "The")),
    ],
)
def test_answer_and_why_it_ended(server, stream, fields, expected):
    message = send(server, "What is the capital of France?", stream, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_are_separate_blocks(scripted, stream):
    message = send(scripted, say(BUSY_TURN), stream, tools=[MESSAGES_TOOL])
    thought, remark, *calls = message.content
    assert (thought.thinking, remark.text, message.stop_reason) == (
        "Hm.",
        "Let me look.",
        "tool_use",
    )
    assert [call.input for call in calls] == [{"city": "Paris"}, {"city": "Madrid"}]


def test_final_assistant_message_is_continued(transformers_server):
    messages = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    assert send(transformers_server, messages).content[0].text == " Paris."


def test_count_tokens_agrees_with_usage(agent_server):
    fields = {"system": [{"type": "text", "text": "Be brief."}], "tools": [MESSAGES_TOOL]}
    messages = [{"role": "user", "content": "Hi"}]
    counted = sdk(agent_server).count_tokens(model="smol", messages=messages, **fields)
    used = send(agent_server, messages, max_tokens=1, **fields).usage
    assert counted.input_tokens == used.input_tokens + used.cache_read_input_tokens > 60


def test_output_format_is_enforced(transformers_server):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = send(transformers_server, "Hi", output_config=config, extra_body=force(CAT))
    assert json.loads(message.content[0].text)["city"] in ("Paris", "Madrid")


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"thread": {"type": "create"}}, "thread_unsupported_request", "thread:"),
        ({"stop_sequence": ["x"]}, "unknown_parameter", "Did you mean 'stop_sequences'?"),
        ({"container": "box"}, "unsupported_parameter", "container:"),
        ({"system": " word" * 9000}, "context_length_exceeded", "prompt is too long"),
    ],
)
def test_errors_have_anthropics_shape(transformers_server, fields, code, words):
    with pytest.raises(anthropic.BadRequestError) as refused:
        send(transformers_server, "Hi", stream=True, extra_body=fields)
    body = refused.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["details"]["error_code"] == code
    assert words in body["error"]["message"]


def test_billing_block_does_not_break_a_shared_prefix(transformers_server):
    def usage(label):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={label};"
        system = [{"type": "text", "text": t} for t in (billing, "Answer as a ferryman would.")]
        return send(transformers_server, "Hi", system=system, max_tokens=1).usage

    first, second = usage("a1"), usage("b2")
    whole = first.input_tokens + first.cache_read_input_tokens
    assert first.input_tokens > 10
    assert (second.input_tokens, second.cache_read_input_tokens) == (1, whole - 1)
