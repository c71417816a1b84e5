"""The items that agents send back, and the conversation that they make."""

import json

import pytest

from endturn.core.objections import Objections
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.validation import validate
from tests.dialects.responses.asking import NO_THOUGHT, post, respond
from tests.support.scripted import say
from tests.support.server import refusal
from tests.support.shared import SHARED, needs_shared

HI = {"role": "user", "content": say("Hi")}


def read(*items):
    objections = Objections("auto")
    body = validate(ResponsesBody, {"input": list(items)}, objections)
    return body.to_chat(objections), objections.ignored


def test_calls_of_every_kind_are_one_turn_and_their_results_follow():
    chat, ignored = read(
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "text"},
        {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}},
        {"role": "assistant", "id": "own", "phase": "commentary", "content": "Wait."},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"text": "2"}]},
        {"type": "local_shell_call_output", "id": "c", "output": "3"},
    )
    turn, *results = chat.messages
    assert (turn.reasoning, turn.content, ignored) == ("Hm", "Wait.", [])
    assert [call.name for call in turn.tool_calls] == ["n__f", "g", "local_shell"]
    assert turn.tool_calls[1].arguments == {"input": "text"}
    assert [r.tool_call_id + r.content for r in results] == ["a1", "b2", "c3"]


def test_incomplete_call_counts_only_if_it_was_answered():
    call = {"type": "function_call", "call_id": "a", "name": "f", "status": "incomplete"}
    result = {"type": "function_call_output", "call_id": "a", "output": "Bad call."}
    assert [m.role for m in read(HI, call)[0].messages] == ["user"]
    assert [m.role for m in read(HI, call, result)[0].messages] == ["user", "assistant", "tool"]


def test_message_between_agents_says_who_sent_it():
    chat, _ = read({"type": "agent_message", "author": "a", "recipient": "b", "content": "Go."})
    assert chat.messages[0].content.splitlines() == ["From a to b:", "Go."]


def test_later_configuration_wins():
    chat, _ = read(HI, {"type": "configuration_update", "reasoning": {"effort": "low"}})
    assert chat.reasoning_effort == "low"


@pytest.mark.parametrize("stream", [False, True])
def test_compaction_item_carries_the_summary_into_the_next_prompt(scripted, stream):
    # The summary is itself a script, so the next answer shows that the model saw it.
    asked = {"role": "user", "content": say(NO_THOUGHT + say(NO_THOUGHT + "Seen."))}
    [item] = respond(scripted, stream, input=[asked, {"type": "compaction_trigger"}]).output
    assert respond(scripted, False, input=[item]).output_text == "Seen."


@pytest.mark.parametrize(
    ("item", "named"),
    [
        ({"type": "web_search_call", "action": {"type": "search"}}, "input[0]"),
        ({"type": "reasoning", "encrypted_content": "gAAA"}, "input[0].encrypted_content"),
    ],
)
def test_leftovers_of_a_session_at_openai_are_named(scripted, item, named):
    reply = post(scripted, input=[item, HI])
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, named)


@pytest.mark.parametrize(
    ("item", "param"),
    [
        ({"type": "compaction", "encrypted_content": "gAAA"}, "input[1]"),
        ({"type": "computer_call"}, "input[1]"),
        ({"type": "custom_tool_call", "name": "f"}, "input[1].input"),
        ({"type": ["message"]}, "input[1].type"),
        ({"content": "Hi"}, "input[1].role"),
        ("Hi", "input[1]"),
    ],
)
def test_item_that_cannot_be_read_is_refused_by_name(scripted, item, param):
    assert refusal(post(scripted, input=[HI, item]))[::2] == (400, param)


@needs_shared
def test_every_body_that_agents_send_is_served(scripted):
    cases = map(json.loads, (SHARED / "agent-requests.jsonl").read_text().splitlines())
    bodies = [case["body"] for case in cases if case["route"] == "/v1/responses"]
    stored = respond(scripted, False, input=say("Hm.</think>Hi")).output
    ids = {item.id.partition("_")[0]: item.id for item in stored}
    assert bodies
    for body in bodies:
        for item in body["input"]:
            if item.get("type") == "item_reference":
                item["id"] = ids[item["id"].partition("_")[0]]
        reply = post(scripted, **body | {"model": None, "instructions": say("Hi")})
        assert reply.status_code == 200, reply.text
        assert '"status":"failed"' not in reply.text
