"""Calls that a grammar enforces, on vLLM."""

import json

import pytest

from tests.support.models import END_OF_TURN, force
from tests.support.reasoning import SWITCH


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "switch"}}]
)
def test_forced_call_fits_its_schema_and_ends_the_turn(vllm_server, choice):
    reply = vllm_server.chat(
        tools=[SWITCH], tool_choice=choice, max_tokens=80, **force(END_OF_TURN)
    )
    [call] = reply.choices[0].message.tool_calls
    assert (reply.choices[0].finish_reason, call.function.name) == ("tool_calls", "switch")
    assert json.loads(call.function.arguments) in ({"state": "on"}, {"state": "off"})
