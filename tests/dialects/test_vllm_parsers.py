"""A server started with the names of vLLM's parsers, through each API."""

import json

import pytest

from tests.support.delegation import PARSERS, TOOLS, outputs, write_case
from tests.support.scripted import COMMAND, say
from tests.support.server import Server, require_vllm
from tests.support.shared import needs_shared
from tests.support.tool_turns import turn

pytestmark = [needs_shared, pytest.mark.slow]

OFFERED = [tool.as_dict() for tool in TOOLS]
FUNCTIONS = [tool["function"] for tool in OFFERED]
END_TOKENS = ("<|end_of_msg|>", "[e~[", "<|im_end|>", "<seed:eos>")


@pytest.fixture(scope="module", params=["kimi-k3", "minimax-m2", "lfm2.5", "seed-oss"])
def case(request):
    return request.param


@pytest.fixture(scope="module")
def server(case, tmp_path_factory):
    require_vllm()
    tools, reasoning = PARSERS[case]
    flags = ["--tool-call-parser", tools, *(["--reasoning-parser", reasoning] if reasoning else [])]
    with Server(write_case(case, tmp_path_factory.mktemp("case")), *flags, command=COMMAND) as s:
        yield s


def script(case, kind):
    """Return the message that makes the engine write a case's reply, and then end it."""
    output = outputs(case)[kind]
    return say(output["text"].removesuffix(max(END_TOKENS, key=output["text"].endswith))), output


def test_the_log_names_the_format(server, case):
    assert f"--tool-call-parser {PARSERS[case][0]}: using the derived format" in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_chat_has_the_reasoning_the_answer_and_the_calls(server, case, stream):
    message, output = script(case, "reasoning")
    assert turn(server, message, stream) == (output["reasoning"], output["content"], [], "stop")

    message, output = script(case, "calls")
    calls = [(call["name"], call["arguments"]) for call in output["calls"]]
    found = turn(server, message, stream, tools=OFFERED, max_tokens=2000)
    assert found[1:] == ("", calls, "tool_calls")


def test_responses_has_the_calls(server, case):
    message, output = script(case, "calls")
    tools = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]
    thought, *items = server.client.responses.create(
        model=server.model, input=message, tools=tools, max_output_tokens=2000
    ).output
    assert thought.type == "reasoning"
    assert [{"name": i.name, "arguments": json.loads(i.arguments)} for i in items] == output[
        "calls"
    ]


def test_messages_has_the_calls(server, case):
    message, output = script(case, "calls")
    tools = [{"name": f["name"], "input_schema": f["parameters"]} for f in FUNCTIONS]
    body = {"messages": [{"role": "user", "content": message}], "tools": tools, "max_tokens": 2000}
    thought, *blocks = server.http.post("/v1/messages", json=body).json()["content"]
    assert thought["type"] == "thinking"
    assert [{"name": b["name"], "arguments": b["input"]} for b in blocks] == output["calls"]


@pytest.mark.parametrize("case", ["kimi-k3"], indirect=True)
def test_the_parser_is_told_that_thinking_is_off(server, case):
    message = say("Hello.<|close|>response<|sep|>")
    assert turn(server, message, True, enable_thinking=False) == ("", "Hello.", [], "stop")
