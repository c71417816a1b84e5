"""The fields of vLLM's own request classes."""

import importlib
from typing import get_args

import pytest

from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import ALIASES
from endturn.dialects.audio import TranscriptionBody
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.pooling import EmbeddingBody, RerankBody, ScoreBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.unknown_fields import VLLM_ONLY
from endturn.dialects.validation import validate
from endturn.http.routes.tokens import TokenizeBody
from tests.support.server import refusal, require_vllm

STRICT = {"X-Endturn-On-Unsupported": "error"}


CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
# Each row has vLLM's class, ours, and the smallest valid request.
REQUESTS = [
    ("openai.chat_completion", "ChatCompletionRequest", ChatBody, CHAT),
    ("openai.completion", "CompletionRequest", CompletionBody, {"prompt": "Hi"}),
    ("openai.responses", "ResponsesRequest", ResponsesBody, {"input": "Hi"}),
    ("anthropic", "AnthropicMessagesRequest", MessagesBody, CHAT),
    ("pooling.embed", "EmbeddingCompletionRequest", EmbeddingBody, {"input": "Hi"}),
    ("pooling.scoring", "RerankRequest", RerankBody, {"query": "a", "documents": ["b"]}),
    ("pooling.scoring", "ScoreTextRequest", ScoreBody, {"text_1": "a", "text_2": "b"}),
    ("serve.tokenize", "TokenizeChatRequest", TokenizeBody, CHAT),
]
SPEECH = ("speech_to_text.transcription", "TranscriptionRequest", TranscriptionBody, {"file": b"a"})


def vllm_class(module, name):
    require_vllm()
    return getattr(importlib.import_module(f"vllm.entrypoints.{module}.protocol"), name)


@pytest.mark.parametrize(("module", "name", "ours", "least"), [*REQUESTS, SPEECH])
def test_false_or_zero_is_applied_or_refused_unless_it_is_vllms_default(module, name, ours, least):
    """A default of None leaves the choice to the model or the server, so it may be on."""
    dropped = []
    for field, info in vllm_class(module, name).model_fields.items():
        kinds = {info.annotation, *get_args(info.annotation)}
        if not kinds & {bool, int, float} or info.default == 0:
            continue
        value, objections = False if bool in kinds else 0, Objections("error")
        try:
            body = validate(ours, least | {field: value}, objections)
        except RequestError:
            continue
        is_the_same_as_unset = field in ("top_k", "min_p", "return_prompt_text")
        if field in body.model_extra and not is_the_same_as_unset:
            dropped.append(field)
    assert dropped == []


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/chat/completions", "watermarking"),
        ("/v1/chat/completions", "separate_reasoning"),
        ("/v1/chat/completions", "skip_special_token"),
        ("/v1/messages", "add_generation_prompt"),
        ("/v1/messages", "parallel_tool_calls"),
    ],
)
def test_switch_that_is_on_by_default_is_refused_where_false_has_no_effect(
    transformers_server, path, field
):
    reply = transformers_server.http.post(path, json={**CHAT, "max_tokens": 1, field: False})
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(field)


@pytest.mark.parametrize(("module", "name", "ours"), [row[:3] for row in (*REQUESTS, SPEECH)])
def test_each_field_works_or_has_a_reason(module, name, ours):
    theirs = vllm_class(module, name)
    known = {*ours.model_fields, *ours.HINTS, *ours.UNSUPPORTED, *ALIASES, *VLLM_ONLY}
    assert theirs.model_fields.keys() - known - getattr(ours, "RENAMED", {}).keys() == set()


def test_unsupported_field_is_refused_with_its_reason_unless_it_is_neutral(transformers_server):
    reply = transformers_server.post_chat(headers=STRICT, stream_interval=4)
    assert refusal(reply) == (400, "unsupported_parameter", "stream_interval")
    assert "--stream-interval" in reply.text
    neutral = transformers_server.post_chat(stream_interval=1, priority=0, include_reasoning=True)
    assert (neutral.status_code, neutral.headers.get("x-endturn-ignored")) == (200, None)


def test_field_that_needs_a_flag_names_it(server):
    assert "--scheduling-policy priority" in server.post_chat(headers=STRICT, priority=1).text
    served = server.post_chat(headers={"X-Vllm-Priority": "1"})
    assert (served.status_code, served.headers["x-endturn-ignored"]) == (200, "X-Vllm-Priority")


def test_request_id_is_in_the_reply_and_may_be_used_twice_at_once(server):
    reply = server.post_chat(request_id="job-7", n=2)
    assert (reply.json()["id"], len(reply.json()["choices"])) == ("chatcmpl-job-7", 2)
    assert reply.headers["x-request-id"] == "job-7"
    stream = server.chat(stream=True, max_tokens=3, request_id='50% "off"')
    assert {chunk.id for chunk in stream} == {'chatcmpl-50% "off"'}
