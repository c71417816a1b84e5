"""The Messages and chat requests of coding agents, on default settings."""

import json

import pytest

from tests.support.scripted import say
from tests.support.server import events
from tests.support.shared import SHARED, needs_shared

pytestmark = needs_shared


def replay(server, amend):
    lines = (SHARED / "agent-requests.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if "responses" not in case["route"]]
    assert cases
    for case in cases:
        body = amend(case["body"])
        reply = server.http.post(case["route"], json=body, headers=case["headers"])
        assert reply.status_code == 200, (case["client"], reply.text)
        if body.get("stream"):
            assert events(reply)[-1] in ("[DONE]", '{"type":"message_stop"}'), reply.text


@pytest.mark.slow
def test_every_body_is_served(scripted):
    script = {"role": "user", "content": say("{}")}
    replay(scripted, lambda b: b | {"model": None, "messages": [script, *b["messages"]]})


@pytest.mark.slow
def test_every_body_is_served_by_a_real_model(agent_server):
    replay(agent_server, lambda body: body | {"max_tokens": 2})
