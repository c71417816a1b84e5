"""Each kind of tool reaches the model as a function, and its calls come back as that kind."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.dialects.responses.call_items import call_writer
from endturn.dialects.responses.toolbox import Address
from tests.dialects.responses.asking import (
    NO_THOUGHT,
    STRICT,
    call_text,
    post,
    respond,
    say_call,
    streamed,
)
from tests.support.openapi import violations
from tests.support.scripted import say
from tests.support.server import refusal
from tests.support.shared import needs_shared

PATCH_TEXT = '*** Begin Patch\n+print("é \\n 🙂")\n*** End Patch'
READ = {"type": "function", "name": "read", "parameters": {"type": "object"}}
PATCH = {"type": "custom", "name": "patch"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client"}
TOOLS = [READ, PATCH, FILES, SEARCH]
CALLS = [
    ("read", {"n": 1}, {"type": "function_call", "name": "read", "arguments": '{"n": 1}'}),
    ("patch", {"input": PATCH_TEXT}, {"type": "custom_tool_call", "input": PATCH_TEXT}),
    ("patch", {"diff": "a"}, {"type": "custom_tool_call", "name": "patch", "input": "a"}),
    ("files__read", {}, {"type": "function_call", "name": "read", "namespace": "files"}),
    ("files__patch", {"input": ""}, {"type": "custom_tool_call", "namespace": "files"}),
    ("tool_search", {"query": "a"}, {"type": "tool_search_call", "arguments": {"query": "a"}}),
]


def count(server, **body):
    reply = server.http.post("/v1/responses/input_tokens", json={"input": "Hi", **body})
    return reply.json()["input_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("name", "arguments", "expected"), CALLS)
def test_call_comes_back_as_the_kind_that_was_offered(scripted, stream, name, arguments, expected):
    [call] = respond(scripted, stream, input=say_call(name, **arguments), tools=TOOLS).output
    assert {key: getattr(call, key) for key in expected} == expected


@needs_shared
def test_calls_of_every_kind_fit_openais_schema(scripted):
    calls = "\n".join(call_text(name, **arguments) for name, arguments, _ in CALLS[2:] + CALLS[:1])
    events = streamed(scripted, input=say(NO_THOUGHT + calls), tools=TOOLS)
    assert len(events[-1]["response"]["output"]) == 5
    one_of_each = {(e["type"], e.get("item", {}).get("type")): e for e in events}.values()
    assert [v for event in one_of_each for v in violations("ResponseStreamEvent", event)] == []


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_custom_input_is_the_same_however_its_json_is_cut(text, ascii_only, size):
    arguments = json.dumps({"input": text}, ensure_ascii=ascii_only)
    writer = call_writer(Address("custom", "patch"))
    pieces = (arguments[i : i + size] for i in range(0, len(arguments), size))
    deltas = [fields["delta"] for piece in pieces for _, fields in writer.extend(piece)]
    assert ("".join(deltas), writer.end()[1]) == (text, {"input": text})


def test_function_named_like_a_namespaces_member_stays_apart(scripted):
    tools = [READ | {"name": "files__read"}, FILES]
    [call] = respond(scripted, False, input=say_call("files__read"), tools=tools).output
    assert (call.name, call.namespace) == ("files__read", None)


def test_deferred_tool_is_shown_once_a_search_has_found_it(scripted):
    hidden = PATCH | {"defer_loading": True}
    assert count(scripted, tools=[SEARCH, hidden]) == count(scripted, tools=[SEARCH])
    assert count(scripted, tools=[hidden]) == count(scripted, tools=[PATCH])

    items = [
        {"role": "user", "content": say_call("files__patch", input="a")},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "patch"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [FILES | {"tools": [hidden]}]},
    ]
    [call] = respond(scripted, False, input=items, tools=[SEARCH]).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")


def test_tools_may_come_as_an_item_of_the_input(scripted):
    items = [{"type": "additional_tools", "tools": [FILES]}, {"role": "user", "content": "Hi"}]
    assert count(scripted, input=items) == count(scripted, tools=[FILES]) > count(scripted)


def test_allowed_tools_leave_the_list_of_tools_as_it_is(scripted):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [PATCH]}
    assert count(scripted, tools=TOOLS, tool_choice=choice) == count(scripted, tools=TOOLS)


def test_real_model_is_made_to_call_a_member_of_a_namespace(agent_server):
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [PATCH, FILES | {"tools": [READ | {"parameters": nothing}]}]
    choice = {"type": "function", "name": "read", "namespace": "files"}
    [call] = respond(agent_server, False, input="Hi", tools=tools, tool_choice=choice).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("files", "read", {})


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}


@pytest.mark.parametrize(
    ("tool", "named"),
    [
        ({"type": "web_search", "external_web_access": True}, "tools[0].type"),
        ({"type": "tool_search"}, "tools[0].type"),
        (PATCH | {"format": GRAMMAR}, "tools[0].format"),
    ],
)
def test_what_agents_offer_unasked_is_named(scripted, tool, named):
    body = {"input": say("Hi"), "tools": [tool]}
    reply = post(scripted, **body)
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, named)
    assert refusal(post(scripted, STRICT, **body)) == (400, "unsupported_parameter", named)


@pytest.mark.parametrize(
    ("tools", "choice", "param"),
    [
        ([{"type": "web_search"}], {"type": "web_search"}, "tool_choice"),
        ([{"type": "web_search"}], "required", "tool_choice"),
        ([READ], {"type": "function", "name": "reed"}, "tool_choice"),
        ([READ | {"type": "functoin"}], "auto", "tools[0].type"),
        ([READ, READ], "auto", "tools"),
        ([FILES | {"tools": [{"type": "custom"}]}], "auto", "tools[0].tools[0].name"),
        ([PATCH | {"format": {"type": "grammar"}}], "auto", "tools[0].format.syntax"),
    ],
)
def test_bad_tools_are_refused_by_name(scripted, tools, choice, param):
    reply = post(scripted, input=say("Hi"), tools=tools, tool_choice=choice)
    assert refusal(reply)[::2] == (400, param)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("read", "function_call_arguments", {"input": PATCH_TEXT}),
        ("patch", "custom_tool_call_input", PATCH_TEXT),
    ],
)
def test_arguments_stream_as_they_are_written(scripted, name, kind, expected):
    events = streamed(scripted, input=say_call(name, input=PATCH_TEXT), tools=TOOLS)
    deltas = [event["delta"] for event in events if event["type"] == f"response.{kind}.delta"]
    text, [call] = "".join(deltas), events[-1]["response"]["output"]
    assert len(deltas) > 5
    assert text == call.get("input", call.get("arguments"))
    assert (json.loads(text) if name == "read" else text) == expected


@pytest.mark.parametrize(("limit", "status"), [(None, "completed"), (75, "incomplete")])
def test_call_that_goes_wrong_is_never_done_and_its_text_follows(scripted, limit, status):
    bad = '<tool_call>\n{"name": "patch", "arguments": {"input": "' + "cat " * 40 + '" oops'
    script = say(f"{NO_THOUGHT}{call_text('read')}\n{bad}")
    fields = {"input": script, "tools": TOOLS, "max_output_tokens": limit}
    with scripted.client.responses.stream(model=scripted.model, **fields) as stream:
        events = list(stream)

    def items(step):
        return [event.item.type for event in events if event.type == f"response.output_item.{step}"]

    assert items("added") == ["function_call", "custom_tool_call", "message"]
    assert items("done") == ["function_call", "message"]
    final, whole = events[-1].response, respond(scripted, False, **fields)
    assert (final.output[1].status, final.output[1].input) == ("incomplete", "")
    assert [item.type for item in whole.output] == ["message", "function_call"]
    assert len({count(scripted, previous_response_id=each.id) for each in (final, whole)}) == 1
    for response in (final, whole):
        assert response.status == status
        assert "cat cat" in response.output_text
        assert response.output_text.strip() in bad
