"""Arguments reach chat and Messages clients while the model writes them."""

import json

import anthropic
import pytest

from tests.support.scripted import say

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
ARGUMENTS = {"text": "one two three four five six seven eight\n" * 3}
TOOLS = {
    "chat/completions": {"type": "function", "function": {"name": "write", "parameters": SCHEMA}},
    "responses": {"type": "function", "name": "write", "parameters": SCHEMA},
    "messages": {"name": "write", "input_schema": SCHEMA},
}


def call(arguments):
    return f'<tool_call>\n{{"name": "write", "arguments": {arguments}}}\n</tool_call>'


def asking(script):
    return [{"role": "user", "content": say(f"</think>\n\n{script}")}]


def over_chat(server, script, max_tokens=400):
    """Stream a chat. Return each call's fragments, the text, and the finish reason."""
    tools, calls, text = [TOOLS["chat/completions"]], [], ""
    for chunk in server.chat(asking(script), tools=tools, max_tokens=max_tokens, stream=True):
        [choice] = chunk.choices
        text += choice.delta.content or ""
        for entry in choice.delta.tool_calls or ():
            if entry.index == len(calls):
                assert entry.id and entry.function.name == "write"
                calls.append([])
            calls[entry.index].append(entry.function.arguments)
    return calls, text, choice.finish_reason


def over_messages(server, script, max_tokens=400):
    sdk = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    fields = {"messages": asking(script), "tools": [TOOLS["messages"]], "max_tokens": max_tokens}
    calls, open_block = [], None
    with sdk.stream(model=server.model, **fields) as stream:
        for event in stream:
            if event.type == "content_block_start":
                assert open_block is None
                open_block = event.index
                calls += [[]] if event.content_block.type == "tool_use" else []
            elif event.type == "content_block_stop":
                open_block = None
            elif event.type == "input_json":
                calls[-1].append(event.partial_json)
        message = stream.get_final_message()
    assert open_block is None
    text = "".join(block.text for block in message.content if block.type == "text")
    reasons = {"tool_use": "tool_calls", "max_tokens": "length", "end_turn": "stop"}
    return calls, text, reasons[message.stop_reason]


@pytest.fixture(params=[over_chat, over_messages])
def stream(request, scripted):
    return lambda *arguments: request.param(scripted, *arguments)


def test_arguments_come_in_fragments(stream):
    calls, text, reason = stream(f"Two.\n{call(json.dumps(ARGUMENTS))}\n{call('{}')}")
    assert [json.loads("".join(fragments)) for fragments in calls] == [ARGUMENTS, {}]
    assert (len(calls[0]) > 20, text, reason) == (True, "Two.", "tool_calls")


@pytest.mark.parametrize(
    ("script", "limit", "expected"),
    [
        (call(json.dumps(ARGUMENTS)), 40, "length"),
        (call('{"text": "one two" oops}'), 400, "stop"),
        (call('{"text": "one two"} oops'), 400, "stop"),
    ],
    ids=["cut off", "malformed", "malformed after the arguments"],
)
def test_broken_call_never_parses_and_its_text_follows(stream, script, limit, expected):
    [fragments], text, reason = stream(script, limit)
    assert reason == expected and script.startswith(text) and "one two" in text
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(fragments))


def test_valid_call_after_a_broken_one_has_its_own_index(stream):
    (_, sound), _, reason = stream(call('{"text": "one two" oops}') + call('{"text": "a"}'))
    assert (json.loads("".join(sound)), reason) == ({"text": "a"}, "tool_calls")


HALF_PAIR = call(r'{"text": "\ud83e \ud83e\udd8a \udd8a"}')
MENDED = {"text": "\ufffd \U0001f98a \ufffd"}


def test_half_a_surrogate_pair_is_replaced_in_a_stream(stream):
    [fragments], _, _ = stream(HALF_PAIR)
    assert json.loads("".join(fragments)) == MENDED


@pytest.mark.parametrize("route", TOOLS)
def test_half_a_surrogate_pair_is_replaced_in_a_whole_reply(scripted, route):
    body = {"input" if route == "responses" else "messages": asking(HALF_PAIR)}
    reply = scripted.http.post(f"/v1/{route}", json=body | {"tools": [TOOLS[route]]}).json()
    if route == "messages":
        assert reply["content"][-1]["input"] == MENDED
    elif route == "responses":
        assert json.loads(reply["output"][-1]["arguments"]) == MENDED
    else:
        [made] = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(made["function"]["arguments"]) == MENDED
