"""The benchmark of tool calls reads its questions and gives each kind of reply its verdict."""

import json
import zipfile

import pytest

from benchmarks import bfcl

PROPERTIES = {
    "city": {"type": "string"},
    "near": {"type": "tuple", "items": {"type": "float"}},
    "note": {"type": "any"},
}
PARAMETERS = {"type": "dict", "properties": PROPERTIES, "required": ["city"]}
QUESTION = {
    "question": [[{"role": "user", "content": "Where is New York?"}]],
    "function": [{"name": "map.find", "parameters": PARAMETERS}],
}
ANSWER = {"ground_truth": [{"map.find": {"city": ["New York", "NYC"], "near": ["", [1.5]]}}]}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    path = tmp_path_factory.mktemp("bfcl") / "data.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for category in bfcl.CATEGORIES:
            for folder, row in ("", QUESTION), ("possible_answer/", ANSWER):
                name = f"bfcl_eval/data/{folder}BFCL_v4_{category}.json"
                wheel.writestr(name, json.dumps({"id": category} | row))
    return bfcl.sample(path, len(bfcl.CATEGORIES), seed=0)[0]


def reply(*arguments, name="map_find", text=None, finish="stop"):
    calls = [{"function": {"name": name, "arguments": each}} for each in arguments]
    return {"finish_reason": finish, "message": {"content": text, "tool_calls": calls}}


@pytest.mark.parametrize(
    ("choice", "verdict"),
    [
        (reply('{"city": "new york."}'), "right"),
        (reply('{"city": "NYC", "near": [1.5]}'), "right"),
        (reply('{"city": "York"}'), "valid"),
        (reply('{"city": "NYC", "note": 1}'), "valid"),
        (reply('{"city": "NYC"}', '{"city": "NYC"}'), "valid"),
        (reply('{"city": "NYC", "near": ["1.5"]}'), "invalid"),
        (reply('{"city": "NYC"}', "{}"), "invalid"),
        (reply('{"city": "NYC"'), "invalid"),
        (reply('{"city": "NYC"}', name="find"), "invalid"),
        (reply('{"city": "NYC"}', text="<tool_call>"), "leaked"),
        (reply(text="In America."), "no call"),
        (reply(text="<tool_call>", finish="length"), "cut"),
    ],
)
def test_a_reply_gets_its_verdict(case, choice, verdict):
    assert bfcl.judge(case, choice)[0] == verdict
