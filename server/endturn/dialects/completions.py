"""The request and the reply of `POST /v1/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, cast

from pydantic import Field, ValidationInfo, model_validator

from endturn.core.chunk import Chunk, ScoredToken
from endturn.core.objections import Objections
from endturn.core.params import Items, refusal_at
from endturn.core.reply import Reply
from endturn.core.request import Request
from endturn.dialects.openai_common import OpenAIBody, OpenAIWriter, prompt_details
from endturn.dialects.unknown_fields import WITHOUT_A_CHAT, UnsupportedField

TokenIds = Items[Annotated[int, Field(strict=True, ge=0)]]
Prompts = str | Items[str] | TokenIds | Items[TokenIds]

# OpenAI's default, which vLLM shares.
_DEFAULT_MAX_TOKENS = 16
# vLLM writes these as null unless they have a value, and programs index them.
_NULL_IN_CHOICE = dict.fromkeys(("prompt_logprobs", "prompt_token_ids"))
_NULL_IN_STREAMED_CHOICE = dict.fromkeys(("stop_reason", "prompt_token_ids", "weight_versions"))


def as_batch(prompts: Prompts) -> list[str] | list[list[int]]:
    """Return a list of prompts, whether one or several were given."""
    is_single = isinstance(prompts, str) or not prompts or isinstance(prompts[0], int)
    return cast("list[str] | list[list[int]]", [prompts] if is_single else prompts)


class CompletionBody(OpenAIBody):
    ID_PREFIX = "cmpl-"
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **OpenAIBody.UNSUPPORTED,
        **WITHOUT_A_CHAT,
        "messages": UnsupportedField("it belongs to /v1/chat/completions."),
    }

    prompt: Prompts

    @model_validator(mode="before")
    @classmethod
    def _split_logprobs(cls, data: Any, info: ValidationInfo) -> Any:
        """On this route, a number in `logprobs` also sets `top_logprobs`."""
        count = data.get("logprobs") if isinstance(data, dict) else None
        if count is None or isinstance(count, bool) or count == "":
            return data
        if data.get("top_logprobs") not in (None, count):
            raise refusal_at("top_logprobs", "disagrees with 'logprobs'. Send one of them")
        if not isinstance(count, int | float) or count % 1 or count < -1:
            raise refusal_at("logprobs", "must be a whole number of -1 or more")
        if info.context is not None:
            info.context["top_logprobs"] = "logprobs"
        return {**data, "logprobs": True, "top_logprobs": count}

    def to_request(self, objections: Objections) -> Request:
        return self.request_for(as_batch(self.prompt), objections, _DEFAULT_MAX_TOKENS)

    def writer(self, model: str, reply: Reply, reply_id: str) -> "CompletionWriter":
        return CompletionWriter(self, model, reply, reply_id)


class CompletionWriter(OpenAIWriter):
    OBJECT = CHUNK_OBJECT = "text_completion"
    PLAIN_CHOICE = (
        b'{"index":%d,"text":%b,"logprobs":null,"finish_reason":null,"stop_reason":null,'
        b'"prompt_token_ids":null,"token_ids":null,"weight_versions":null}'
    )
    NULL_IN_CHUNK: ClassVar[Mapping[str, None]] = {"kv_transfer_params": None}

    def choice(self, chunk: Chunk, *, streamed: bool) -> dict[str, Any]:
        logprobs = None if chunk.logprobs is None else _logprobs(chunk.logprobs)
        unasked = _NULL_IN_STREAMED_CHOICE if streamed else _NULL_IN_CHOICE
        return {"text": chunk.text, "logprobs": logprobs, **unasked, **prompt_details(chunk)}


def _logprobs(tokens: list[ScoredToken]) -> dict[str, Any]:
    return {
        "tokens": [scored.token.text for scored in tokens],
        "token_logprobs": [scored.token.logprob for scored in tokens],
        "text_offset": [scored.offset for scored in tokens],
        "top_logprobs": [
            None if token.logprob is None else {t.text: t.logprob for t in (*alternatives, token)}
            for token, alternatives, _ in tokens
        ],
    }
