"""The remote engine, which writes requests in OpenAI's format."""

from collections.abc import Mapping
from typing import Any

from endturn.core.chunk import Usage
from endturn.core.conversation import Chat, Message, Part
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.core.request import JsonFormat, Request
from endturn.upstreams.base import Hints, RemoteEngine, without_empty
from endturn.upstreams.openai.profiles import Profile
from endturn.upstreams.openai.reader import OpenAIReader
from endturn.upstreams.transport import Json, Upstream

# These parameters are written differently for chat and for completions.
_BY_ROUTE = {"max_tokens", "logprobs", "top_logprobs", "echo", "exclude_input_from_output"}
_CHAT_HINTS = (
    *("user", "safety_identifier", "verbosity", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_TIERS = ("auto", "default", "flex", "scale", "priority", "fast")


def openai_headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


class OpenAIEngine(RemoteEngine):
    """Forwards chats and completions, with the fields that the upstream's `Profile` lists."""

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
        # Some upstreams require past reasoning, and others refuse a key that they do not use.
        self._reasoning_key = "reasoning" if "reasoning" in profile.features else None

    def write(self, request: Request, objections: Objections) -> tuple[str, Json]:
        params, first = request.params, request.prompts[0]
        hints = Hints(objections, forwards="hints" in self.features)
        body = {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            **_sampling_fields(params, self._profile),
            **_format_fields(request.response_format, hints),
            **_hint_fields(hints, is_chat=isinstance(first, Chat)),
        }
        if added := self._added_end_tokens(params):
            body["stop_token_ids"] = [*params.stop_token_ids, *added]
        if isinstance(first, Chat):
            key = self._reasoning_key
            if not key and any(message.reasoning for message in first.messages):
                objections.ignore("messages[].reasoning")
            body["messages"] = [_message_fields(message, key, hints) for message in first.messages]
            hints.report_unused()
            fields = _chat_fields(first, params, self._profile, self._template_defaults)
            return "chat/completions", body | fields
        hints.report_unused()
        if params.echo and params.return_token_ids:
            objections.reject_unless_warn(
                "return_token_ids", "vLLM does not echo the prompt when this is set."
            )
            del body["return_token_ids"]
        return "completions", body | _completion_fields(request)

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


def _sampling_fields(params: GenerationParams, profile: Profile) -> Json:
    """Return all set parameters, even neutral ones, since the upstream's defaults may differ."""
    names = set(params.model_fields_set & profile.params) - _BY_ROUTE
    fields = params.model_dump(mode="json", include=names, by_alias=True)
    if params.structured_outputs:
        given = params.structured_outputs.model_dump(by_alias=True, exclude_defaults=True)
        fields["structured_outputs"] = given
    if "bad" in fields:
        fields["bad_words"] = fields.pop("bad")
    if params.truncate_prompt_tokens is not None:
        fields["truncation_side"] = "left"  # Otherwise the tokenizer chooses which end to keep.
    return without_empty(fields)


def _hint_fields(hints: Hints, *, is_chat: bool) -> Json:
    """Return the hints to forward, except `metadata`, which OpenAI takes only with `store`."""
    if not is_chat:
        return without_empty({"user": hints.take("user")})
    fields = {name: hints.take(name) for name in _CHAT_HINTS}
    return without_empty(fields | {"service_tier": hints.take("service_tier", _TIERS)})


def _format_fields(format: JsonFormat | None, hints: Hints) -> Json:
    if format is None:
        return {}
    if format == JsonFormat({"type": "object"}):
        return {"response_format": {"type": "json_object"}}
    name, description = hints.take("format.name"), hints.take("format.description")
    schema = without_empty({"name": name or "response", "description": description})
    schema |= {"schema": format.schema, "strict": format.strict}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def _completion_fields(request: Request) -> Json:
    params, prompts = request.params, request.prompts
    fields = {
        "max_tokens": params.max_tokens,
        "logprobs": _alternatives(params),
        "echo": params.echo or None,
    }
    return {"prompt": prompts[0] if len(prompts) == 1 else prompts, **without_empty(fields)}


def _chat_fields(
    chat: Chat, params: GenerationParams, profile: Profile, template_defaults: Mapping[str, Any]
) -> Json:
    kwargs, thinks = dict(chat.template_kwargs), chat.enable_thinking
    if thinks is not None and kwargs.setdefault("enable_thinking", thinks) != thinks:
        raise RequestError("enable_thinking", "disagrees with chat_template_kwargs. Send one.")
    fields = {
        profile.chat_limit: params.max_tokens,
        "reasoning_effort": chat.reasoning_effort,
        "chat_template_kwargs": {**template_defaults, **kwargs},
        **_tool_fields(chat),
    }
    if params.logprobs:
        fields["logprobs"] = True
        if "top_logprobs" in profile.params:
            fields["top_logprobs"] = _alternatives(params)
    if not chat.add_generation_prompt:
        fields["add_generation_prompt"] = False
        fields["continue_final_message"] = chat.continue_final_message
    return without_empty(fields)


def _alternatives(params: GenerationParams) -> int | None:
    # llama-server sends no logprobs without an alternative. The reader drops the extra one.
    return max(params.top_logprobs, 1) if params.logprobs else None


def _tool_fields(chat: Chat) -> Json:
    if not chat.tools:
        return {}
    named = chat.named_tool and {"type": "function", "function": {"name": chat.named_tool}}
    return {
        "tools": [tool.as_dict() for tool in chat.tools],
        "tool_choice": named or chat.tool_choice,
        "parallel_tool_calls": None if chat.parallel_tool_calls else False,
    }


def _message_fields(message: Message, reasoning_key: str | None, hints: Hints) -> Json:
    content = message.content
    extras = {
        "name": message.name,
        **({reasoning_key: message.reasoning} if reasoning_key else {}),
        "tool_calls": [call.as_dict(call.arguments_text) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    written = content if isinstance(content, str) else [_part(part, hints) for part in content]
    return {"role": message.role, "content": written, **without_empty(extras)}


def _part(part: Part, hints: Hints) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.audio_format:
        audio = {"data": part.url.partition(",")[2], "format": part.audio_format}
        return {"type": "input_audio", "input_audio": audio}
    kind, detail = f"{part.modality}_url", hints.take(f"{part.path}.detail")
    return {"type": kind, kind: without_empty({"url": part.url, "detail": detail})}
