"""A request, in OpenAI's format."""

from collections.abc import Mapping
from typing import Any

from endturn.core.conversation import Chat, Message, Part
from endturn.core.errors import RequestError
from endturn.core.params import GenerationParams, is_empty
from endturn.core.request import JsonFormat, Request
from endturn.upstreams.hints import Hints
from endturn.upstreams.openai.profiles import Profile
from endturn.upstreams.transport import Json

# Their form depends on the route.
_BY_ROUTE = {"max_tokens", "logprobs", "top_logprobs", "echo", "exclude_input_from_output"}
_CHAT_HINTS = (
    *("user", "safety_identifier", "verbosity", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_TIERS = ("auto", "default", "flex", "scale", "priority", "fast")


def sampling_fields(params: GenerationParams, profile: Profile) -> Json:
    """Neutral values that were set go too, since the upstream's defaults may be others."""
    names = set(params.model_fields_set & profile.params) - _BY_ROUTE
    fields = params.model_dump(mode="json", include=names, by_alias=True)
    if params.structured_outputs:
        given = params.structured_outputs.model_dump(by_alias=True, exclude_defaults=True)
        fields["structured_outputs"] = given
    if "bad" in fields:
        fields["bad_words"] = fields.pop("bad")
    if params.truncate_prompt_tokens is not None:
        fields["truncation_side"] = "left"  # Otherwise the tokenizer chooses which end to keep.
    return _present(fields)


def hint_fields(hints: Hints, *, is_chat: bool) -> Json:
    """Not `metadata`, which OpenAI takes only on a reply that it stores."""
    if not is_chat:
        return _present({"user": hints.take("user")})
    fields = {name: hints.take(name) for name in _CHAT_HINTS}
    return _present(fields | {"service_tier": hints.take("service_tier", _TIERS)})


def format_fields(format: JsonFormat | None, hints: Hints) -> Json:
    if format is None:
        return {}
    if format == JsonFormat({"type": "object"}):
        return {"response_format": {"type": "json_object"}}
    name, description = hints.take("format.name"), hints.take("format.description")
    schema = _present({"name": name or "response", "description": description})
    schema |= {"schema": format.schema, "strict": format.strict}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def completion_fields(request: Request) -> Json:
    params, prompts = request.params, request.prompts
    fields = {
        "max_tokens": params.max_tokens,
        "logprobs": _alternatives(params),
        "echo": params.echo or None,
    }
    return {"prompt": prompts[0] if len(prompts) == 1 else prompts, **_present(fields)}


def chat_fields(
    chat: Chat, params: GenerationParams, profile: Profile, template_defaults: Mapping[str, Any]
) -> Json:
    fields = {
        profile.chat_limit: params.max_tokens,
        "reasoning_effort": chat.reasoning_effort,
        "chat_template_kwargs": {**template_defaults, **_template_kwargs(chat)},
        **_tool_fields(chat),
    }
    if params.logprobs:
        fields["logprobs"] = True
        if "top_logprobs" in profile.params:
            fields["top_logprobs"] = _alternatives(params)
    if not chat.add_generation_prompt:
        fields["add_generation_prompt"] = False
        fields["continue_final_message"] = chat.continue_final_message
    return _present(fields)


def _alternatives(params: GenerationParams) -> int | None:
    # To llama-server, no alternatives means no logprobs. The reader drops the extra one.
    return max(params.top_logprobs, 1) if params.logprobs else None


def _template_kwargs(chat: Chat) -> Json:
    kwargs, thinks = dict(chat.template_kwargs), chat.enable_thinking
    if thinks is not None and kwargs.setdefault("enable_thinking", thinks) != thinks:
        raise RequestError("enable_thinking", "disagrees with chat_template_kwargs. Send one.")
    return kwargs


def _tool_fields(chat: Chat) -> Json:
    if not chat.tools:
        return {}
    named = chat.named_tool and {"type": "function", "function": {"name": chat.named_tool}}
    return {
        "tools": [tool.as_dict() for tool in chat.tools],
        "tool_choice": named or chat.tool_choice,
        "parallel_tool_calls": None if chat.parallel_tool_calls else False,
    }


def message_fields(message: Message, reasoning_key: str | None, hints: Hints) -> Json:
    content = message.content
    extras = {
        "name": message.name,
        **({reasoning_key: message.reasoning} if reasoning_key else {}),
        "tool_calls": [call.as_dict(call.arguments_text) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    written = content if isinstance(content, str) else [_part(part, hints) for part in content]
    return {"role": message.role, "content": written, **_present(extras)}


def _part(part: Part, hints: Hints) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    detail = hints.take(f"{part.path}.detail")
    return {"type": "image_url", "image_url": _present({"url": part.url, "detail": detail})}


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if not is_empty(value)}
