"""The anthropic engine. Its limits follow the request types of Anthropic's SDK, version 2.25."""

from collections.abc import Mapping, Sequence
from typing import Any

from endturn.core.chunk import Usage
from endturn.core.conversation import Chat, Tool
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import Objections, unsupported_error
from endturn.core.request import JsonFormat, Request
from endturn.upstreams.anthropic.reader import MessagesReader
from endturn.upstreams.anthropic.schemas import enforceable
from endturn.upstreams.anthropic.turns import conversation_fields
from endturn.upstreams.base import Hints, RemoteEngine, without_empty
from endturn.upstreams.transport import Json

# The API has no sampling fields: not even temperature, top_p or top_k.
ANTHROPIC_PARAMS = frozenset({"max_tokens", "stop"})
ANTHROPIC_URL = "https://api.anthropic.com"

_VERSION = "2026-10-21"
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def anthropic_headers(key: str) -> dict[str, str]:
    return {"anthropic-version": _VERSION, **({"x-api-key": key} if key else {})}


class AnthropicEngine(RemoteEngine):
    name = "anthropic"
    params = ANTHROPIC_PARAMS
    features = frozenset(
        {
            *(
                "response_format",
                "tool_choice",
                "tool_choice_none",
                "parallel_tool_calls",
                "strict",
            ),
            *("reasoning_effort", "enable_thinking", "continue_final_message", "cache_control"),
        }
    )
    # The API requires a limit, and refuses one above the model's own.
    defaults: Mapping[str, Any] = {"max_tokens": 4096}
    takes_prompts = False
    takes_any_role = False

    def write(self, request: Request, objections: Objections) -> tuple[str, Json]:
        chat = request.prompts[0]
        if not isinstance(chat, Chat):
            reason = "the anthropic engine takes only messages. Use /v1/chat/completions."
            raise unsupported_error("prompt", reason)
        _check_last_turn(chat, objections)
        output = {
            "effort": _effort(chat, objections),
            "format": _format(request.response_format, objections),
        }
        hints = Hints(objections)
        body = {
            "model": self.model,
            "stream": True,
            "max_tokens": request.params.max_tokens,
            "stop_sequences": _stop_sequences(request.params.stop, objections),
            **conversation_fields(chat.messages, objections),
            "tools": [_tool(tool, hints, objections) for tool in chat.tools],
            "tool_choice": _tool_choice(chat) if chat.tools else None,
            "thinking": _thinking(chat),
            "output_config": without_empty(output),
            **_hint_fields(hints),
        }
        hints.report_unused()
        return "messages", without_empty(body)

    def reader(self, request: Request, usage: Usage) -> MessagesReader:
        return MessagesReader(usage)


def _check_last_turn(chat: Chat, objections: Objections) -> None:
    """Refuse a chat that disagrees with the API, which always continues a last assistant turn."""
    continues = chat.messages[-1].role == "assistant"
    if chat.continue_final_message and not continues:
        reason = "the anthropic engine can continue only the assistant's message."
        objections.reject_unless_warn("continue_final_message", reason)
    elif continues and not chat.continue_final_message:
        raise unsupported_error(
            "messages",
            "the last one is the assistant's, which the anthropic engine can only continue. "
            "Set continue_final_message, or add a message from the user.",
        )


def _stop_sequences(stops: Sequence[str], objections: Objections) -> list[str]:
    usable = [stop for stop in stops if stop.strip()]
    if len(usable) < len(stops):
        reason = "the anthropic engine cannot stop at whitespace alone."
        objections.reject_unless_warn("stop", reason)
    return usable


def _hint_fields(hints: Hints) -> Json:
    metadata = hints.peek("metadata")
    if isinstance(metadata, dict) and metadata.keys() == {"user_id"}:
        metadata = hints.take("metadata")
    else:
        user = hints.take("safety_identifier") or hints.take("user")
        metadata = {"user_id": user} if user else None
    return {
        "metadata": metadata,
        "cache_control": hints.take("cache_control"),
        "service_tier": hints.take("service_tier", ("auto", "standard_only")),
        "speed": hints.take("speed"),
    }


def _tool(tool: Tool, hints: Hints, objections: Objections) -> Json:
    schema = {"type": "object", **tool.schema}
    if tool.strict:  # The API only shows a non-strict schema to the model, so any keyword is fine.
        schema = enforceable(schema, tool.path, True, objections)
    fields = {
        "name": tool.name,
        "description": tool.description,
        "input_schema": schema,
        "strict": tool.strict,
        "cache_control": tool.cache_control or hints.take(f"{tool.path}.cache_control"),
        "eager_input_streaming": hints.take(f"{tool.path}.eager_input_streaming"),
    }
    return {name: value for name, value in fields.items() if value}


def _tool_choice(chat: Chat) -> Json:
    choice: Json = {"type": _TOOL_CHOICES[chat.tool_choice]}
    if chat.named_tool:
        choice = {"type": "tool", "name": chat.named_tool}
    if not chat.parallel_tool_calls and chat.tool_choice != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _thinking(chat: Chat) -> Json | None:
    if chat.enable_thinking and chat.reasoning_effort == "none":
        raise RequestError("reasoning_effort", "'none' disagrees with enable_thinking. Send one.")
    if chat.enable_thinking:  # Some models hide their reasoning unless it is asked for.
        return {"type": "adaptive", "display": "summarized"}
    if chat.enable_thinking is False or chat.reasoning_effort == "none":
        return {"type": "disabled"}
    return None


def _effort(chat: Chat, objections: Objections) -> str | None:
    effort = chat.reasoning_effort
    if effort in _EFFORTS:
        return effort
    if effort and effort != "none":
        reason = f"the anthropic engine takes none, {', '.join(_EFFORTS)}, not '{shorten(effort)}'."
        objections.reject_if_strict("reasoning_effort", reason)
    return None


def _format(format: JsonFormat | None, objections: Objections) -> Json | None:
    if format is None:
        return None
    if format.schema == {"type": "object"}:
        reason = "the anthropic engine needs a schema with properties, and has no JSON mode."
        objections.reject_unless_warn("response_format", reason)
        return None
    schema = enforceable(format.schema, "response_format", format.strict, objections)
    return {"type": "json_schema", "schema": schema}
