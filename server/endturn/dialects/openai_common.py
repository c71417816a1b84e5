"""The request fields and the reply writer that OpenAI's chat and completions routes share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar, Literal

from pydantic import Field

from endturn.core.chunk import Chunk, ScoredToken
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams, Items, StructuredOutputs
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
# OpenAI's schema allows no null here, and programs written for vLLM expect the field.
_FINGERPRINT = {"system_fingerprint": f"endturn-{version('endturn')}"}
# vLLM writes these as null unless they were asked for, and programs index them.
_NULL_IN_REPLY = dict.fromkeys(
    ("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics")
)
_NULL_IN_USAGE = dict.fromkeys(("created_cache_tokens", "multimodal_tokens"))
_TAG_FIELDS = ("format", "structures", "triggers")


class PaddingOptions(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "include_obfuscation": ignorable("stream events are never padded.")
    }


class StreamOptions(PaddingOptions):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    @property
    def has_running_usage(self) -> bool:
        """Whether every chunk carries usage. As in vLLM, `include_usage: false` rules that out."""
        is_refused = "include_usage" in self.model_fields_set and not self.include_usage
        return self.continuous_usage_stats and not is_refused


class JsonSchema(DialectModel):
    HINTS = frozenset({"name", "description"})

    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(DialectModel):
    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    json_schema: JsonSchema | None = None
    format: dict[str, Any] | None = None
    structures: Items[dict[str, Any]] | None = None
    triggers: Items[str] | None = None

    def to_tag(self, objections: Objections) -> str | None:
        """Return the JSON of the structural tag, in xgrammar's present or legacy form."""
        given = {name: value for name in _TAG_FIELDS if (value := getattr(self, name)) is not None}
        if self.type != "structural_tag":
            for name in given:
                reason = "it needs the type 'structural_tag'."
                objections.reject_unless_warn(f"response_format.{name}", reason)
            return None
        name = "format" if self.structures is None else "triggers"
        required(given.get(name), f"response_format.{name}")
        return json.dumps({"type": self.type, **given})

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
        elif options.continuous_usage_stats and not options.has_running_usage:
            objections.ignore("stream_options.continuous_usage_stats")
        return Request(
            prompts,
            self._params(objections),
            self.stream,
            self.response_format.to_format(objections),
            default_max_tokens,
            running_usage=self.stream and options.has_running_usage,
        )

    def _params(self, objections: Objections) -> GenerationParams:
        """Return the parameters, in which a format that is a structural tag has its usual place."""
        if not (tag := self.response_format.to_tag(objections)):
            return self
        if self.structured_outputs:
            reason = "cannot be combined with a structural tag. Send one of them."
            raise RequestError("structured_outputs", reason)
        objections.client_names["structured_outputs"] = "response_format"
        constraint = StructuredOutputs.model_validate({"structural_tag": tag})
        return self.model_copy(update={"structured_outputs": constraint})


class OpenAIWriter(ABC):
    """Writes a chat or completions reply, whole or as events. A subclass formats each choice."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    PLAIN_CHOICE: ClassVar[bytes]
    """The JSON of a text-only choice, with `%` placeholders for its index and its text."""
    NULL_IN_CHUNK: ClassVar[Mapping[str, None]] = {}
    """The fields that vLLM writes at the top level of every chunk that has a choice."""

    def __init__(self, body: OpenAIBody, model: str, reply: Reply, reply_id: str) -> None:
        self._usage = reply.usage
        self._ends_with_usage = body.stream_options.include_usage
        self._has_running_usage = body.stream_options.has_running_usage
        self._tokens_sent = 0
        self._with_ids = body.return_token_ids or not body.detokenize
        self.id = reply_id or body.ID_PREFIX + secrets.token_hex(16)
        self._head = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._is_plain = not (self._with_ids or body.logprobs or self._has_running_usage)
        if body.stream:
            head = (
                event({**self._head, **self.NULL_IN_CHUNK})
                .removesuffix(b"}\n\n")
                .replace(b"%", b"%%")
            )
            self._plain_event = head + b',"choices":[' + self.PLAIN_CHOICE + b"]}\n\n"

    @abstractmethod
    def choice(self, chunk: Chunk, *, streamed: bool) -> dict[str, Any]:
        """Return the dialect's own fields of a choice: its text and its logprobs."""

    def opening(self, chunk: Chunk) -> dict[str, Any]:
        """Return the fields of any event that goes before a choice's first chunk."""
        return {}

    def extra_fields(self, chunk: Chunk) -> dict[str, Any]:
        """Return the dialect's own fields at the top level of a whole reply."""
        return {}

    def whole(self, choices: list[Chunk]) -> dict[str, Any]:
        usage = self._token_usage()
        usage["prompt_tokens_details"] |= _NULL_IN_USAGE
        return {
            **self._head,
            "choices": [self._choice(chunk, streamed=False) for chunk in choices],
            "usage": usage,
            **_FINGERPRINT,
            **_NULL_IN_REPLY,
            **self.extra_fields(choices[0]),
            **(choices[0].transfer_params or {}),
        }

    def events(self, chunk: Chunk) -> bytes:
        if chunk.index not in self._begun:
            return self._first_events(chunk)
        if self._is_plain and not (
            chunk.finish_reason or chunk.reasoning or chunk.call_deltas
        ):  # Nearly every token takes this fast path.
            text = chunk.text
            if not text:
                return b""
            return self._plain_event % (chunk.index, encode_basestring_ascii(text).encode())
        return self._full_event(chunk)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"  # Load testers would take an empty chunk for the first token.

    def last_events(self) -> bytes:
        usage = b""
        if self._ends_with_usage:
            usage = event(
                {**self._head, "choices": [], "usage": self._token_usage(), **_FINGERPRINT}
            )
        return usage + b"data: [DONE]\n\n"

    def error_event(self, error: RequestError) -> bytes:
        return event(openai_error(error))

    def _first_events(self, chunk: Chunk) -> bytes:
        self._begun.add(chunk.index)
        if not (opening := self.opening(chunk)):
            return self._full_event(chunk)
        if self._has_running_usage:
            opening["usage"] = self._token_usage(self._tokens_sent)
        return event(self._head | opening) + self.events(chunk)

    def _full_event(self, chunk: Chunk) -> bytes:
        fields = {
            **self._head,
            "choices": [self._choice(chunk, streamed=True)],
            **self.NULL_IN_CHUNK,
        }
        if chunk.finish_reason:
            fields |= {"kv_transfer_params": None, **(chunk.transfer_params or {})}
            if not self._ends_with_usage:
                fields |= _FINGERPRINT
        if self._has_running_usage:
            fields["usage"], self._tokens_sent = self._token_usage(), self._usage.completion_tokens
        return event(fields)

    def _choice(self, chunk: Chunk, *, streamed: bool) -> dict[str, Any]:
        choice = {
            "index": chunk.index,
            **self.choice(chunk, streamed=streamed),
            "finish_reason": chunk.finish_reason,
            "token_ids": chunk.token_ids if self._with_ids else None,
        }
        if chunk.finish_reason:
            choice |= {"stop_reason": chunk.stop_reason, "weight_versions": None}
        if not streamed:
            choice["routed_experts"] = None
        if chunk.perf_metrics:
            choice["perf_metrics"] = chunk.perf_metrics
        return choice

    def _token_usage(self, produced: int | None = None) -> dict[str, Any]:
        """Return the usage now, or as it was when the reply had `produced` tokens."""
        usage = self._usage
        if produced is not None:
            reasoning = min(usage.reasoning_tokens, produced)
            usage = replace(usage, completion_tokens=produced, reasoning_tokens=reasoning)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def prompt_details(chunk: Chunk) -> dict[str, Any]:
    """Return those of vLLM's fields about the prompt that were requested."""
    fields: dict[str, Any] = {}
    if chunk.prompt_text is not None:
        fields["prompt_text"] = chunk.prompt_text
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
