"""The fields of vLLM's own request classes."""

import importlib

import pytest

from endturn.dialects.chat.body import ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.fields.vllm import LACKING
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.tasks.embeddings import EmbeddingBody
from endturn.dialects.tasks.scoring import RerankBody, ScoreBody
from endturn.http.routes.tokens import TokenizeBody
from endturn.params import ALIASES
from tests.support.server import refusal, require_vllm

STRICT = {"X-Endturn-On-Unsupported": "error"}


@pytest.mark.parametrize(
    ("module", "name", "ours"),
    [
        ("openai.chat_completion", "ChatCompletionRequest", ChatBody),
        ("openai.completion", "CompletionRequest", CompletionBody),
        ("openai.responses", "ResponsesRequest", ResponsesBody),
        ("anthropic", "AnthropicMessagesRequest", MessagesBody),
        ("pooling.embed", "EmbeddingCompletionRequest", EmbeddingBody),
        ("pooling.scoring", "RerankRequest", RerankBody),
        ("pooling.scoring", "ScoreTextRequest", ScoreBody),
        ("serve.tokenize", "TokenizeChatRequest", TokenizeBody),
    ],
)
def test_each_field_works_or_has_a_reason(module, name, ours):
    require_vllm()
    theirs = getattr(importlib.import_module(f"vllm.entrypoints.{module}.protocol"), name)
    known = {*ours.model_fields, *ours.HINTS, *ours.UNSUPPORTED, *ALIASES, *LACKING}
    assert theirs.model_fields.keys() - known - getattr(ours, "RENAMED", {}).keys() == set()


def test_lacking_field_is_refused_with_its_reason_unless_it_is_neutral(transformers_server):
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
