"""The remote engine."""

from collections.abc import Mapping
from typing import Any

from endturn.core.chunk import Usage
from endturn.core.conversation import Chat
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.core.request import Request
from endturn.upstreams.base import RemoteEngine
from endturn.upstreams.hints import Hints
from endturn.upstreams.openai.body import (
    chat_fields,
    completion_fields,
    format_fields,
    hint_fields,
    message_fields,
    sampling_fields,
)
from endturn.upstreams.openai.profiles import Profile
from endturn.upstreams.openai.reader import OpenAIReader
from endturn.upstreams.transport import Json, Upstream


def openai_headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


class OpenAIEngine(RemoteEngine):
    name = "remote"

    def __init__(
        self,
        upstream: Upstream,
        model: str,
        profile: Profile,
        end_tokens: Mapping[int, str],
        template_defaults: Mapping[str, Any],
    ) -> None:
        super().__init__(upstream, model)
        self.params = profile.params
        self.features = profile.features
        self._profile = profile
        self._end_tokens = end_tokens
        self._template_defaults = template_defaults
        # Some upstreams demand their reasoning back, and others refuse a key that is not theirs.
        self._reasoning_key = "reasoning" if "reasoning" in profile.features else None

    def write(self, request: Request, objections: Objections) -> tuple[str, Json]:
        params, first = request.params, request.prompts[0]
        hints = Hints(objections, forwards="hints" in self.features)
        body = {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            **sampling_fields(params, self._profile),
            **format_fields(request.response_format, hints),
            **hint_fields(hints, is_chat=isinstance(first, Chat)),
        }
        if added := self._added_end_tokens(params):
            body["stop_token_ids"] = [*params.stop_token_ids, *added]
        if isinstance(first, Chat):
            key = self._reasoning_key
            if not key and any(message.reasoning for message in first.messages):
                objections.ignore("messages[].reasoning")
            body["messages"] = [message_fields(message, key, hints) for message in first.messages]
            hints.name_the_rest()
            fields = chat_fields(first, params, self._profile, self._template_defaults)
            return "chat/completions", body | fields
        hints.name_the_rest()
        if params.echo and params.return_token_ids:
            objections.reject_unless_warn(
                "return_token_ids", "with it, vLLM does not echo the prompt."
            )
            del body["return_token_ids"]
        return "completions", body | completion_fields(request)

    def reader(self, request: Request, usage: Usage) -> OpenAIReader:
        end_tokens = self._added_end_tokens(request.params)
        return OpenAIReader(request.params, end_tokens, usage, self._note_reasoning_key)

    def _note_reasoning_key(self, key: str) -> None:
        self._reasoning_key = self._reasoning_key or key

    def _added_end_tokens(self, params: GenerationParams) -> dict[int, str]:
        # vLLM applies stop_token_ids even under ignore_eos, so the model's own ids stay out.
        if params.ignore_eos:
            return {}
        return {i: text for i, text in self._end_tokens.items() if i not in params.stop_token_ids}
