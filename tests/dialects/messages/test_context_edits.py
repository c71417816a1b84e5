"""`context_management`: each edit gives the same prompt as a conversation edited by hand."""

import pytest

from tests.dialects.weather import MESSAGES_TOOL
from tests.support.scripted import say

CLEARED = "[This result was cleared to save room.]"
REPORT = "Rain, then sun. " * 20
USES = {
    "type": "clear_tool_uses_20250919",
    "trigger": {"type": "tool_uses", "value": 2},
    "keep": {"type": "tool_uses", "value": 1},
}


def history(*results, emptied=0):
    turns = [{"role": "user", "content": say("Done.")}]
    for i, result in enumerate(results):
        arguments = {} if i < emptied else {"city": "Paris"}
        call = {"type": "tool_use", "id": f"c{i}", "name": "get_weather", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": f"c{i}", "content": result}
        turns += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]
    return turns


def post(server, route, messages, *edits, **fields):
    body = {"messages": messages, "tools": [MESSAGES_TOOL], **fields}
    body |= {"context_management": {"edits": edits}} if edits else {}
    return server.http.post(f"/v1/{route}", json=body)


def count(server, messages, *edits):
    return post(server, "messages/count_tokens", messages, *edits).json()["input_tokens"]


WHOLE = history(REPORT, REPORT, REPORT)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, history(CLEARED, CLEARED, REPORT)),
        ({"clear_tool_inputs": True}, history(CLEARED, CLEARED, REPORT, emptied=2)),
        ({"clear_tool_inputs": ["other"]}, history(CLEARED, CLEARED, REPORT)),
        ({"trigger": {"type": "input_tokens", "value": 300}}, history(CLEARED, CLEARED, REPORT)),
        ({"trigger": {"type": "input_tokens", "value": 3000}}, WHOLE),
        ({"trigger": {"type": "tool_uses", "value": 3}}, WHOLE),
        ({"exclude_tools": ["get_weather"]}, WHOLE),
        ({"clear_at_least": {"type": "input_tokens", "value": 3000}}, WHOLE),
    ],
)
def test_old_tool_results_are_cleared(scripted, fields, expected):
    assert count(scripted, WHOLE, USES | fields) == count(scripted, expected)


def test_reply_says_what_was_cleared(scripted):
    before, after = count(scripted, WHOLE), count(scripted, WHOLE, USES)
    reply = post(scripted, "messages", WHOLE, USES).json()
    report = {"type": USES["type"], "cleared_tool_uses": 2, "cleared_input_tokens": before - after}
    assert reply["context_management"] == {"applied_edits": [report]}
    assert reply["usage"]["input_tokens"] == after < before


def test_edit_rescues_a_prompt_that_is_too_long(scripted):
    long = history(*[REPORT * 40] * 3)
    assert post(scripted, "messages", long).status_code == 400
    assert post(scripted, "messages", long, USES).status_code == 200


def test_reasoning_is_cleared_by_turn(scripted):
    answer = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    question = {"role": "user", "content": say("Done.")}
    turns = [question, {"role": "assistant", "content": answer}] * 3 + [question]
    reply = post(scripted, "messages", turns, {"type": "clear_thinking_20251015"}).json()
    assert reply["context_management"]["applied_edits"][0]["cleared_thinking_turns"] == 2


def test_edit_of_another_kind_is_named(scripted):
    response = post(scripted, "messages", WHOLE, USES, {"type": "compact_20260112", "more": 1})
    assert response.headers["x-endturn-ignored"] == "context_management.edits[1]"
    assert len(response.json()["context_management"]["applied_edits"]) == 1


def test_amount_in_the_wrong_unit_is_refused(scripted):
    response = post(scripted, "messages", WHOLE, USES | {"keep": {"type": "input_tokens"}})
    assert response.json()["error"]["details"]["param"] == "context_management.edits[0].keep.type"
