"""`tool_choice` and tool search leave the start of the prompt as it was. Replies are scripted."""

import json

import pytest

from tests.support.scripted import say
from tests.support.tool_turns import turn

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
NAMES = ("read", "erase")
FOR_CHAT = [{"type": "function", "function": {"name": n, "parameters": SCHEMA}} for n in NAMES]
FOR_RESPONSES = [{"type": "function", "name": name, "parameters": SCHEMA} for name in NAMES]
FOR_MESSAGES = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
ONLY_READ = {"type": "allowed_tools", "allowed_tools": {"tools": FOR_CHAT[:1]}}
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "chat/completions": {"messages": HI, "tools": FOR_CHAT},
    "responses": {"input": HI, "tools": FOR_RESPONSES},
    "messages": {"messages": HI, "tools": FOR_MESSAGES},
}


def call(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"path": "a"}}}}\n</tool_call>'


def explain(server, route, **fields):
    response = server.http.post(f"/v1/{route}/explain", json=BODIES[route] | fields)
    assert response.status_code == 200, response.text
    return response.json()


def history(server, route, **fields):
    """Return the prompt without the opening of the reply."""
    return explain(server, route, **fields)["prompt"].rpartition("<|im_start|>")[0]


@pytest.mark.parametrize(
    ("route", "choice"),
    [
        ("chat/completions", "none"),
        ("chat/completions", ONLY_READ),
        ("responses", "none"),
        ("responses", {"type": "allowed_tools", "tools": FOR_RESPONSES[1:]}),
        ("messages", {"type": "none"}),
    ],
)
def test_a_choice_changes_no_token_of_the_prompt_and_needs_no_grammar(scripted, route, choice):
    chosen = explain(scripted, route, tool_choice=choice)
    assert (chosen["prompt"], chosen["has_grammar"]) == (explain(scripted, route)["prompt"], False)


@pytest.mark.parametrize(("choice", "shown"), [("none", []), (ONLY_READ, FOR_CHAT[:1])])
def test_tools_are_left_out_where_no_grammar_could_bar_them(scripted, choice, shown):
    route = "chat/completions"
    chosen = explain(scripted, route, tool_choice=choice, ignore_eos=True)
    assert chosen["prompt"] == explain(scripted, route, tools=shown)["prompt"]


BROKEN = '<tool_call>\n{"name": "read", "arguments": {path}}\n</tool_call>'
READ = [("read", {"path": "a"})]
REPLIES = {
    "a call becomes an answer": ("none", (call("read"), "No."), "No.", []),
    "after a remark": ("none", (f"So.\n{call('read')}", "So.\nNo."), "So.\nNo.", []),
    "a broken call": ("none", (BROKEN, "No."), "No.", []),
    "a model that insists": ("none", (f"So.{call('read')}",), "So.", []),
    "a model that insists on a broken call": ("none", (f"So.{BROKEN}",), "So.", []),
    "an allowed call": (ONLY_READ, (call("read"),), "", READ),
    "another tool": (ONLY_READ, (call("erase"), call("read")), "", READ),
    "a model that insists on another": (ONLY_READ, (call("erase") + call("read"),), "", READ),
    "or on one that is unknown": (ONLY_READ, (f"So.{call('burn')}",), "So.", []),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", REPLIES)
def test_a_call_that_is_ruled_out_never_comes_back(scripted, case, stream):
    choice, scripts, content, calls = REPLIES[case]
    fields = {"tools": FOR_CHAT, "tool_choice": choice, "enable_thinking": False}
    finish = "tool_calls" if calls else "stop"
    assert turn(scripted, say(*scripts), stream, **fields) == ("", content, calls, finish)


@pytest.mark.parametrize("limit", [4, 12, 24])
def test_a_call_that_is_cut_off_under_none_leaves_no_markup(scripted, limit):
    fields = {"tools": FOR_CHAT, "tool_choice": "none", "enable_thinking": False}
    _, content, calls, _ = turn(scripted, say(call("read")), False, max_tokens=limit, **fields)
    assert ("<tool_call>" in content, "name" in content, calls) == (False, False, [])


def searched_in_messages(result):
    use = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "c", "content": result}
    return [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [found]}]


DEFERRED = [FOR_MESSAGES[0], FOR_MESSAGES[1] | {"defer_loading": True}]
FOUND = searched_in_messages([{"type": "tool_reference", "tool_name": "erase"}])
DEFINITION = json.dumps({"name": "erase", "description": "", "parameters": SCHEMA})


def test_a_tool_found_in_messages_is_defined_in_the_result_even_once_that_is_cleared(scripted):
    before = history(scripted, "messages", tools=DEFERRED)
    amount = {"type": "tool_uses", "value": 0}
    edit = {"type": "clear_tool_uses_20250919", "trigger": amount, "keep": amount}
    for fields in {}, {"context_management": {"edits": [edit]}}:
        after = history(scripted, "messages", tools=DEFERRED, messages=FOUND, **fields)
        assert after.startswith(before)
        assert after.count(DEFINITION) == 1


def test_a_found_tool_is_listed_once_a_summary_has_replaced_its_search(scripted):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    assert DEFINITION in history(
        scripted, "messages", tools=DEFERRED, messages=[*FOUND, summary, *HI]
    )


def test_a_tool_found_in_responses_is_defined_in_the_result(scripted):
    tools = [
        FOR_RESPONSES[1] | {"defer_loading": True},
        {"type": "tool_search", "execution": "client"},
    ]
    search = {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "erase"}}
    output = {"type": "tool_search_output", "call_id": "c", "tools": tools[:1]}
    before = history(scripted, "responses", tools=tools)
    for choice in "auto", "none", {"type": "function", "name": "erase"}:
        fields = {"tools": tools, "input": [*HI, search, output], "tool_choice": choice}
        after = history(scripted, "responses", **fields)
        assert after.startswith(before)
        assert after.count(DEFINITION) == 1
