"""Seeded fuzzing of every route: no 500, no hang, and the engine still answers."""

import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endturn.core.params import ALIASES, PARAM_INFO
from tests.dialects.weather import CHAT_TOOL, MESSAGES_TOOL, RESPONSES_TOOL, SCHEMA
from tests.support.models import CAT, force
from tests.support.server import ENDTURN, Server, environment

CALL = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
PARTS = [{"type": "text", "text": "Hi"}]
SEEDS = {
    "/v1/completions": {"prompt": ["Hi"], "logprobs": 1, "echo": True, "stop": ["x"], "n": 2},
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": PARTS},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "sunny"},
        ],
        "tools": [CHAT_TOOL],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "sunny"},
        ],
        "tools": [RESPONSES_TOOL],
        "tool_choice": "required",
    },
    "/v1/messages": {
        "system": PARTS,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": PARTS}]},
        ],
        "tools": [MESSAGES_TOOL],
        "stream": True,
    },
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": PARTS}]},
    "/v1/embeddings": {"input": ["Hi"]},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
SCALARS = st.sampled_from(
    [None, True, 0, 1, 2, -1, 0.5, 1e-40, 1e308, 2**63, 49152, "", "a", "\x00"]
)
VALUES = st.recursive(
    SCALARS | st.text(max_size=4) | st.sampled_from([float("nan"), "assistant", "image", "object"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "type", "json"]), inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def target(tiny_checkpoint, engine):
    flags = ["--chat-template", "chatml-tools", "--sampling-defaults", '{"max_tokens": 2}']
    with Server(tiny_checkpoint, *flags, "--max-model-len", 320, engine=engine) as server:
        yield server
        assert server.chat(max_tokens=1, **force(CAT)).choices[0].message.content == " cat"
        assert "Traceback" not in server.log.partition("Listening on")[2]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.parametrize("route", SEEDS)
@settings(max_examples=80)
@given(data=st.data())
def test_mutated_request_gets_an_answer_or_a_4xx(target, route, data):
    body = json.loads(json.dumps(SEEDS[route]))
    spots = [*places(body), *((body, name) for name in (*PARAM_INFO, *ALIASES))]
    for index in data.draw(st.lists(st.integers(0, len(spots) - 1), min_size=1, max_size=2)):
        node, key = spots[index]
        node[key] = data.draw(VALUES)
    headers = {"X-Endturn-On-Unsupported": data.draw(st.sampled_from(["warn", "error"]))}
    reply = target.http.post(route, content=json.dumps(body), headers=headers)
    assert reply.status_code in (200, 400), reply.text
    assert "internal_error" not in reply.text


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(target, tmp_path):
    command = [
        *(ENDTURN.replace("bin/endturn", "bin/schemathesis"), "run", f"{target.url}/openapi.json"),
        *("--checks", "not_a_server_error", "--phases", "fuzzing", "--seed", "1"),
        *("--max-examples", "15", "--request-timeout", "60", "--suppress-health-check", "all"),
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=environment()
    )
    assert result.returncode == 0, result.stdout[-4000:]
