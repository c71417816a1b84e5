"""The request fields and the reply writer that OpenAI's chat and completions routes share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar, Literal

from pydantic import Field

from endturn.core.chunk import Chunk, ScoredToken
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.reply import Reply
from endturn.core.request import JsonFormat, Request
from endturn.dialects.base import GenerationBody, event
from endturn.dialects.errors import openai_error
from endturn.dialects.unknown_fields import GUIDED_KINDS, DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required

OPENAI_HINTS = frozenset(
    {
        *("user", "metadata", "safety_identifier", "service_tier", "verbosity"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
)


class PaddingOptions(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "include_obfuscation": ignorable("stream events are never padded.")
    }


class StreamOptions(PaddingOptions):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(DialectModel):
    HINTS = frozenset({"name", "description"})

    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(DialectModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def to_format(self, objections: Objections) -> JsonFormat | None:
        field = "response_format.json_schema"
        if self.type == "json_schema":
            given = required(self.json_schema, field)
            return JsonFormat(given.definition, given.strict)
        if self.json_schema:
            objections.reject_unless_warn(field, "it needs the type 'json_schema'.")
        return JsonFormat({"type": "object"}) if self.type == "json_object" else None


class OpenAIBody(GenerationBody):
    HINTS = OPENAI_HINTS
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "store": ignorable("only /v1/responses stores its replies."),
        **{f"guided_{k}": UnsupportedField(f"use structured_outputs.{k}.") for k in GUIDED_KINDS},
    }

    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def request_for(
        self, prompts: Any, objections: Objections, default_max_tokens: int | None = None
    ) -> Request:
        options = self.stream_options
        if not self.stream and (options.include_usage or options.continuous_usage_stats):
            objections.reject_if_strict("stream_options", "it applies only when stream is true.")
        return Request(
            prompts,
            self,
            self.stream,
            self.response_format.to_format(objections),
            default_max_tokens,
            running_usage=self.stream and options.continuous_usage_stats,
        )


class OpenAIWriter(ABC):
    """Writes a chat or completions reply, whole or as events. A subclass formats each choice."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    PLAIN_CHOICE: ClassVar[bytes]
    """The JSON of a text-only choice, with `%` placeholders for its index and its text."""

    def __init__(self, body: OpenAIBody, model: str, reply: Reply, reply_id: str) -> None:
        self._usage = reply.usage
        self._options = body.stream_options
        self._with_ids = body.return_token_ids or not body.detokenize
        self._head = {
            "id": reply_id or body.ID_PREFIX + secrets.token_hex(16),
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._is_plain = not (
            self._with_ids or body.logprobs or self._options.continuous_usage_stats
        )
        if body.stream:
            head = event(self._head).removesuffix(b"}\n\n").replace(b"%", b"%%")
            self._plain_event = head + b',"choices":[' + self.PLAIN_CHOICE + b"]}\n\n"

    @abstractmethod
    def choice(self, chunk: Chunk, *, first: bool, streamed: bool) -> dict[str, Any]:
        """Return the dialect's own fields of a choice: its text and its logprobs."""

    def whole(self, choices: list[Chunk]) -> dict[str, Any]:
        written = [self._choice(chunk, first=True, streamed=False) for chunk in choices]
        extra = self.extra_fields(choices[0])
        return {**self._head, "choices": written, **extra, "usage": self._token_usage()}

    def extra_fields(self, chunk: Chunk) -> dict[str, Any]:
        """Return the fields that go at the reply's top level, beside its choices."""
        return chunk.transfer_params or {}

    def events(self, chunk: Chunk) -> bytes:
        first = chunk.index not in self._begun
        if self._is_plain and not (
            first or chunk.finish_reason or chunk.reasoning or chunk.call_deltas
        ):  # Nearly every token takes this fast path.
            text = chunk.text
            if not text:
                return b""
            return self._plain_event % (chunk.index, encode_basestring_ascii(text).encode())
        self._begun.add(chunk.index)
        choice = self._choice(chunk, first=first, streamed=True)
        usage = {"usage": self._token_usage()} if self._options.continuous_usage_stats else {}
        return event({**self._head, "choices": [choice], **self.extra_fields(chunk), **usage})

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"  # Load testers would take an empty chunk for the first token.

    def last_events(self) -> bytes:
        wanted = self._options.include_usage
        usage = (
            event({**self._head, "choices": [], "usage": self._token_usage()}) if wanted else b""
        )
        return usage + b"data: [DONE]\n\n"

    def error_event(self, error: RequestError) -> bytes:
        return event(openai_error(error))

    def _choice(self, chunk: Chunk, *, first: bool, streamed: bool) -> dict[str, Any]:
        choice = {
            "index": chunk.index,
            **self.choice(chunk, first=first, streamed=streamed),
            "finish_reason": chunk.finish_reason,
        }
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
        if self._with_ids:
            choice["token_ids"] = chunk.token_ids
        if chunk.perf_metrics:
            choice["perf_metrics"] = chunk.perf_metrics
        return choice

    def _token_usage(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def prompt_details(chunk: Chunk) -> dict[str, Any]:
    """Return vLLM's `prompt_token_ids` and `prompt_logprobs`, if they were requested."""
    fields: dict[str, Any] = {}
    if chunk.prompt_token_ids is not None:
        fields["prompt_token_ids"] = chunk.prompt_token_ids
    if chunk.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [None, *map(_by_token_id, chunk.prompt_logprobs[1:])]
    return fields


def content_logprobs(tokens: list[ScoredToken]) -> list[dict[str, Any]]:
    """Convert logprobs to the format that chat and Responses share."""
    return [
        {
            "token": token.text,
            "logprob": token.logprob,
            "bytes": list(token.bytes),
            "top_logprobs": [
                {"token": other.text, "logprob": other.logprob, "bytes": list(other.bytes)}
                for other in alternatives
            ],
        }
        for token, alternatives, _ in tokens
    ]


def _by_token_id(scored: ScoredToken) -> dict[int, dict[str, Any]]:
    return {
        token.id: {"logprob": token.logprob, "rank": token.rank, "decoded_token": token.text}
        for token in (scored.token, *scored.alternatives)
    }
