"""Replies have the fields that programs written for vLLM index, where vLLM writes them."""

import json

import pytest

from tests.dialects.test_vllm_fields import vllm_class
from tests.support.models import CAT, force
from tests.support.openapi import violations
from tests.support.server import events
from tests.support.shared import needs_shared

ASK = [{"role": "user", "content": "Hi"}]
CHAT = ("/v1/chat/completions", {"messages": ASK})
BATCH = ("/v1/chat/completions/batch", {"messages": [ASK, ASK]})
TEXT = ("/v1/completions", {"prompt": "Hi"})
HEAD = {"id", "object", "created", "model", "choices"}
CHOICE = {"index", "logprobs", "finish_reason"}


def post(server, route, **fields):
    path, body = route
    return server.http.post(path, json={"max_tokens": 3, **force(CAT), **body, **fields})


def chunks_of(server, route, **fields):
    return [json.loads(data) for data in events(post(server, route, stream=True, **fields))[:-1]]


def missing(theirs, ours, path=""):
    """Return the paths of the keys that only `theirs` has."""
    if isinstance(theirs, list):
        return missing(theirs[0], ours[0], path) if theirs else set()
    if not isinstance(theirs, dict):
        return set()
    inner = (missing(theirs[key], ours[key], f"{path}{key}.") for key in theirs.keys() & ours)
    return {path + key for key in theirs.keys() - ours}.union(*inner)


@pytest.mark.parametrize(
    ("route", "module", "name"),
    [
        (CHAT, "openai.chat_completion", "ChatCompletionResponse"),
        (BATCH, "openai.chat_completion", "ChatCompletionResponse"),
        (TEXT, "openai.completion", "CompletionResponse"),
    ],
)
def test_whole_reply_has_every_field_of_vllms(transformers_server, route, module, name):
    ours = post(transformers_server, route).json()
    theirs = vllm_class(module, name).model_validate(ours).model_dump()
    # OpenAI's schema allows no null for function_call.
    assert missing(theirs, ours) <= {"choices.message.function_call"}


@needs_shared
@pytest.mark.parametrize(
    ("route", "whole", "chunk"),
    [
        (CHAT, "CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
        (TEXT, "CreateCompletionResponse", "CompletionChunk"),
    ],
)
def test_replies_still_fit_openais_schemas(transformers_server, route, whole, chunk):
    assert violations(whole, post(transformers_server, route).json()) == []
    for each in chunks_of(transformers_server, route, stream_options={"include_usage": True}):
        assert violations(chunk, each) == []


@pytest.mark.parametrize("fields", [{}, {"logprobs": True}], ids=["plain", "scored"])
def test_chat_stream_opens_with_the_role_and_ends_with_the_stop_reason(transformers_server, fields):
    opening, *middle, last = chunks_of(transformers_server, CHAT, **fields)
    assert opening["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert (opening["prompt_token_ids"], opening["prompt_text"]) == (None, None)
    assert middle
    for chunk in middle:
        assert (chunk.keys(), chunk["choices"][0].keys()) == (HEAD, CHOICE | {"delta", "token_ids"})
    assert last.keys() == HEAD | {"kv_transfer_params", "system_fingerprint"}
    ending = {"delta", "token_ids", "stop_reason", "weight_versions"}
    assert last["choices"][0].keys() == CHOICE | ending


@pytest.mark.parametrize("fields", [{}, {"logprobs": 0}], ids=["plain", "scored"])
def test_every_chunk_of_a_completion_has_the_same_fields(transformers_server, fields):
    extra = {"text", "stop_reason", "prompt_token_ids", "token_ids", "weight_versions"}
    for chunk in chunks_of(transformers_server, TEXT, **fields):
        assert chunk.keys() - {"system_fingerprint"} == HEAD | {"kv_transfer_params"}
        assert chunk["choices"][0].keys() == CHOICE | extra


def test_prompt_is_described_in_a_chat_streams_first_chunk_alone(transformers_server):
    fields = {"return_token_ids": True, "return_prompt_text": True}
    opening, *rest = chunks_of(transformers_server, CHAT, **fields)
    whole = post(transformers_server, CHAT, **fields).json()
    assert opening["prompt_text"] == whole["prompt_text"]
    assert whole["prompt_text"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert opening["prompt_token_ids"] == whole["prompt_token_ids"]
    assert all(chunk.keys().isdisjoint({"prompt_text", "prompt_token_ids"}) for chunk in rest)
    assert [i for chunk in rest for i in chunk["choices"][0]["token_ids"]] == [CAT] * 3


def test_usage_that_is_switched_off_is_in_no_chunk(transformers_server):
    options = {"include_usage": False, "continuous_usage_stats": True}
    reply = post(transformers_server, TEXT, stream=True, stream_options=options)
    assert '"usage"' not in reply.text
    assert reply.headers["x-endturn-ignored"] == "stream_options.continuous_usage_stats"
