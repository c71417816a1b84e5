"""The remote engine in front of a real llama-server."""

import json

import pytest

from tests.support import gguf, models
from tests.support.models import CAT, force
from tests.support.server import refusal
from tests.support.tools import find_tool
from tests.upstreams.peer import FRANCE, PARIS, peer
from tests.upstreams.upstream import relay


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program, folder = find_tool("llama-server"), tmp_path_factory.mktemp("llama-server")
    path = gguf.convert(models.copy_smol(folder), folder / "smol.gguf")
    with (
        peer(program, "--model", path, "--ctx-size", 512, "--threads", 1) as url,
        relay("smol", url) as server,
    ):
        yield server
    path.unlink()


def test_answer_comes_whole_or_streamed(server):
    whole = server.chat(FRANCE, max_tokens=30)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (PARIS, "stop")
    options = {"include_usage": True}
    *chunks, last = server.chat(FRANCE, max_tokens=30, stream=True, stream_options=options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == PARIS
    assert last.usage.total_tokens == whole.usage.total_tokens > 30


def test_parameters_take_effect(server):
    reply = server.chat(n=2, max_tokens=3, **force(CAT))
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == [
        (" cat cat cat", "length")
    ] * 2
    assert reply.usage.completion_tokens == 6
    assert server.chat(FRANCE, stop=" of").choices[0].message.content == "The capital"


def test_several_prompts_are_completed(server):
    reply = server.complete(["Red fox", "Blue sky"], max_tokens=2, **force(CAT))
    assert [choice.text for choice in reply.choices] == [" cat cat"] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 4)


def test_logprobs_come_back_on_both_routes(server):
    [entry] = server.chat(FRANCE, max_tokens=1, logprobs=True).choices[0].logprobs.content
    assert (entry.token, entry.top_logprobs) == ("The", []) and entry.logprob < 0
    [choice] = server.complete(max_tokens=2, logprobs=3).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert [len(top) for top in choice.logprobs.top_logprobs] == [3, 3]


def test_answer_follows_a_schema(server):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    [choice] = server.chat(response_format=format, max_tokens=40).choices
    assert json.loads(choice.message.content) == {"a": 1}


def test_overflow_is_recognised(server):
    response = server.post_chat(messages=[{"role": "user", "content": "fox " * 900}], stream=True)
    assert refusal(response)[:2] == (400, "context_length_exceeded")
