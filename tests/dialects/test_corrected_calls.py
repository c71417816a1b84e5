"""A call that could not be run is corrected within its reply. The faults here are scripted."""

import json

import anthropic
import pytest

from endturn.generation.run.correction import MAX_FOR_A_CALL
from tests.support.models import copy_smol, with_tools_template
from tests.support.scripted import COMMAND, say
from tests.support.server import Server

EDIT = {"properties": {"new": {"type": "string"}, "line": {"type": "integer", "minimum": 1}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "minLength": 1},
        "text": {"type": "string"},
        "mode": {"enum": ["append", "replace"]},
        "count": {"type": "integer"},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"edit": {"type": "object", **EDIT, "required": ["new", "line"]}},
}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
TEXT = "Zürich 🦉 one two three four five six seven eight nine ten"
GOOD = {"text": TEXT, "path": "a.txt"}
EDITS = {"path": "a", "edits": [{"new": TEXT, "line": 2}, {"new": TEXT, "line": 3}]}


def call(arguments, name="write"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


def asking(wrong, right=None):
    scripts = (each and f"Hm.\n</think>\n\nSo.\n{each}" for each in (wrong, right))
    return [{"role": "user", "content": say(*scripts)}]


def over_chat(server, messages):
    [choice] = server.chat(messages, tools=TOOLS, max_tokens=500).choices
    calls = [json.loads(each.function.arguments) for each in choice.message.tool_calls]
    return choice.message.content, calls


def chat_fragments(server, messages):
    text, calls = "", []
    for chunk in server.chat(messages, tools=TOOLS, max_tokens=500, stream=True):
        text += chunk.choices[0].delta.content or ""
        for entry in chunk.choices[0].delta.tool_calls or ():
            calls += [[]] * (entry.index == len(calls))
            calls[entry.index].append(entry.function.arguments)
    return text, calls


def over_chat_stream(server, messages):
    text, calls = chat_fragments(server, messages)
    return text, [json.loads("".join(fragments)) for fragments in calls]


def over_messages_stream(server, messages):
    sdk = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    tools = [{"name": "write", "input_schema": SCHEMA}]
    with sdk.stream(model=server.model, messages=messages, tools=tools, max_tokens=500) as stream:
        blocks = stream.get_final_message().content
    text = "".join(block.text for block in blocks if block.type == "text")
    return text, [block.input for block in blocks if block.type == "tool_use"]


def over_responses_stream(server, messages):
    tools = [{"type": "function", "name": "write", "parameters": SCHEMA, "strict": False}]
    with server.client.responses.stream(model=server.model, input=messages, tools=tools) as stream:
        response = stream.get_final_response()
    calls = [item for item in response.output if item.type == "function_call"]
    assert {item.status for item in calls} == {"completed"}
    return response.output_text, [json.loads(item.arguments) for item in calls]


FAULTS = {
    "a tool that was not offered": (call(GOOD, "erase"), [GOOD], "name"),
    "a missing argument": (call({"text": TEXT}), [GOOD], "arguments"),
    "an unknown argument": (call({"text": TEXT, "file": "a.txt"}), [GOOD], "arguments"),
    "an empty string": (call(GOOD | {"path": ""}), [GOOD], "arguments"),
    "a value that is not listed": (
        call(GOOD | {"mode": "add"}),
        [GOOD | {"mode": "append"}],
        "arguments",
    ),
    "a nested value": (call(EDITS).replace("3", "0"), [EDITS], "arguments"),
    "a nested argument is missing": (call(EDITS).replace(', "line": 3', ""), [EDITS], "arguments"),
    "the turn ends inside a string": (call(GOOD).partition(" seven")[0], [GOOD], "syntax"),
    "broken JSON": (call(GOOD).replace('"path":', "path ="), [GOOD], "syntax"),
    "no JSON at all": ("<tool_call>\n{write a.txt}\n</tool_call>", [GOOD], "syntax"),
    "the first of two calls": (call({"text": TEXT}), [GOOD, {"path": "b"}], "arguments"),
    "the second of two calls": (call(GOOD) + "\n" + call({}), [GOOD, {"path": "b"}], "arguments"),
}


@pytest.mark.parametrize(
    "ask", [over_chat, over_chat_stream, over_messages_stream, over_responses_stream]
)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_dialect_gets_only_the_corrected_call(scripted, ask, fault):
    wrong, right, cause = FAULTS[fault]
    before = scripted.metric("endturn_tool_call_corrections_total", 0, fault=cause)
    assert ask(scripted, asking(wrong, "\n".join(map(call, right)))) == ("So.", right)
    assert scripted.metric("endturn_tool_call_corrections_total", fault=cause) == before + 1


@pytest.mark.parametrize("fault", FAULTS)
def test_usage_and_token_ids_are_those_of_what_was_returned(scripted, tokenizer, fault):
    wrong, right, _ = FAULTS[fault]
    right = "\n".join(map(call, right))
    fields = {"tools": TOOLS, "max_tokens": 500, "return_token_ids": True, "n": 2}
    reply, sound = (scripted.chat(asking(*each), **fields) for each in ([wrong, right], [right]))
    for choice in reply.choices:
        assert tokenizer.decode(choice.token_ids) == tokenizer.decode(sound.choices[0].token_ids)
    assert reply.usage.completion_tokens == sum(len(c.token_ids) for c in reply.choices)
    assert reply.usage.completion_tokens_details == sound.usage.completion_tokens_details


def test_nested_text_streams_before_and_after_a_correction(scripted):
    _, [fragments] = chat_fragments(scripted, asking(call(EDITS).replace("2", "0"), call(EDITS)))
    assert json.loads("".join(fragments)) == EDITS
    assert max(map(len, fragments)) < len(TEXT)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"path": "a", "count": "5"}, {"path": "a", "count": 5}),
        ('{"path": 3.10}', {"path": "3.10"}),
        ({"path": "a", "edits": json.dumps([{"new": "5", "line": "2"}])}, None),
        ({"arguments": GOOD}, GOOD),
        ({"name": "write", "input": json.dumps(GOOD)}, GOOD),
    ],
)
def test_what_can_be_converted_without_loss_needs_no_correction(scripted, written, meant):
    before = scripted.metric("endturn_tool_call_corrections_total", 0)
    meant = meant or {"path": "a", "edits": [{"new": "5", "line": 2}]}
    assert over_chat_stream(scripted, asking(call(written))) == ("So.", [meant])
    assert scripted.metric("endturn_tool_call_corrections_total", 0) == before


def test_a_call_that_stays_wrong_is_passed_on_as_a_call(scripted):
    headers = {"X-Request-Id": "stubborn"}
    messages = asking(call({"text": TEXT}, "erase"))
    reply = scripted.post_chat(headers, messages=messages, tools=TOOLS, max_tokens=500).json()
    [made] = reply["choices"][0]["message"]["tool_calls"]
    assert (made["function"]["name"], reply["choices"][0]["finish_reason"]) == (
        "erase",
        "tool_calls",
    )
    assert scripted.metric("endturn_tool_calls_invalid_total", fault="name") >= 1
    [line] = (json.loads(line) for line in scripted.log.splitlines() if "stubborn" in line)
    assert (line["corrected_calls"], line["invalid_calls"]) == (["name"] * MAX_FOR_A_CALL, ["name"])


def test_a_value_that_no_grammar_can_put_right_is_streamed_once_and_passed_on(scripted):
    parameters = {"properties": {"a": {"type": "string"}, "b": {"uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "write", "parameters": parameters}}]
    wrong = {"a": TEXT, "b": [1, 1]}
    before = scripted.metric("endturn_tool_call_corrections_total", 0)
    chunks = scripted.chat(asking(*[call(wrong)] * 2), tools=tools, max_tokens=500, stream=True)
    entries = [entry for chunk in chunks for entry in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(entry.function.arguments for entry in entries)) == wrong
    assert scripted.metric("endturn_tool_call_corrections_total") == before + MAX_FOR_A_CALL


def test_a_call_inside_unclosed_reasoning_is_corrected(scripted):
    script = say("Hm.\n" + call({"text": TEXT}), "Hm.\n" + call(GOOD))
    assert over_chat_stream(scripted, script) == ("", [GOOD])


def test_an_answer_that_replaces_a_call_inside_reasoning_is_not_more_reasoning(scripted):
    script = say("Hm.\n" + call(GOOD), "Hm.\n</think>\n\nNo need.")
    [choice] = scripted.chat(script, tools=TOOLS, tool_choice="none", max_tokens=500).choices
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", "No need.")


def test_the_reasoning_budget_holds_after_a_correction(scripted):
    script = say("Hm.\n" + call({}), "Hm.\n" + call({"path": "a"}) + " hm" * 200)
    [choice] = scripted.chat(script, tools=TOOLS, thinking_token_budget=100, max_tokens=150).choices
    assert 0 < choice.message.reasoning.count(" hm") < 100
    assert choice.message.content


@pytest.mark.parametrize("schema", [{"required": True}, {"required": ["x"], "$ref": "#/nowhere"}])
def test_a_schema_that_has_no_grammar_loses_no_call(scripted, schema):
    parameters = {"required": ["x"], "properties": {"y": schema}}
    tools = [{"type": "function", "function": {"name": "write", "parameters": parameters}}]
    script = call({"y": {}}) + "\n" + call({"x": 1})
    [choice] = scripted.chat(asking(script), tools=tools, max_tokens=500).choices
    assert [each.function.arguments for each in choice.message.tool_calls] == [
        '{"y": {}}',
        '{"x": 1}',
    ]


def test_the_token_limit_holds_across_a_correction(scripted):
    messages = asking(call({"path": "a", "mode": "add"}), call({"path": "a", "text": TEXT * 9}))
    reply = scripted.chat(messages, tools=TOOLS, max_tokens=90)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (90, "length")


@pytest.mark.slow
@pytest.mark.parametrize(("level", "has_grammar"), [("auto", False), ("parameter", True)])
def test_the_operator_can_choose_no_correction_or_a_grammar(tmp_path, level, has_grammar):
    folder = with_tools_template(copy_smol(tmp_path, weights=False))
    body = {"messages": [{"role": "user", "content": say(call({}))}], "tools": TOOLS}
    with Server(folder, "--tool-strict-level", level, command=COMMAND) as server:
        explained = server.http.post("/v1/chat/completions/explain", json=body).json()
        [choice] = server.post_chat(**body, max_tokens=99).json()["choices"]
        assert explained["has_grammar"] == has_grammar
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == "{}"
        assert server.metric("endturn_tool_call_corrections_total", 0) == 0


@pytest.mark.slow
def test_tool_choice_holds_without_corrections_and_the_operator_can_hide_the_tools(tmp_path):
    folder = with_tools_template(copy_smol(tmp_path, weights=False))
    flags = "--tool-strict-level", "auto", "--exclude-tools-when-tool-choice-none"
    tools = [*TOOLS, {"type": "function", "function": {"name": "erase"}}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS}}
    with Server(folder, *flags, command=COMMAND) as server:
        script = say(call({}, "erase"), call({}))
        [choice] = server.chat(script, tools=tools, tool_choice=allowed, max_tokens=99).choices
        assert [each.function.name for each in choice.message.tool_calls] == ["write"]
        hidden = server.chat(say("Hi"), tools=tools, tool_choice="none")
        assert hidden.usage.prompt_tokens == server.chat(say("Hi")).usage.prompt_tokens
