"""Anthropic's stream, as chunks."""

from collections.abc import Mapping

from endturn.chunk import Chunk, FinishReason, ToolCall, Usage
from endturn.upstreams.base import whole_calls
from endturn.upstreams.transport import Json, UpstreamError

_FINISHES: Mapping[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
# Anthropic's `input_tokens` leaves out those that touched the cache.
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesReader:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._used: Json = {}
        self._ending: Json = {}
        self._calls: dict[int, ToolCall] = {}

    def feed(self, event: Json) -> list[Chunk]:
        match event["type"]:
            case "message_start":
                self._count(event["message"].get("usage"))
            case "content_block_start":
                return self._open(event["index"], event["content_block"])
            case "content_block_delta":
                return self._extend(event["index"], event["delta"])
            case "message_delta":
                self._ending = event["delta"]
                self._count(event.get("usage"))
            case "message_stop":
                return [self._finish()]
        return []

    def _open(self, index: int, block: Json) -> list[Chunk]:
        if block["type"] == "tool_use":
            self._calls[index] = ToolCall(block["id"], block["name"], "")
        return _words(block)

    def _extend(self, index: int, delta: Json) -> list[Chunk]:
        if call := self._calls.get(index):
            arguments = call.arguments + (delta.get("partial_json") or "")
            self._calls[index] = call._replace(arguments=arguments)
        return _words(delta)

    def _finish(self) -> Chunk:
        reason = self._ending.get("stop_reason", "")
        if reason == "schema_enforcement_failed":
            raise UpstreamError("The upstream could not hold the answer to its schema.")
        if reason not in _FINISHES:
            raise UpstreamError("The upstream gave up on the answer.")
        finish = _FINISHES[reason]
        calls = whole_calls(list(self._calls.values()), cut_off=finish == "length")
        if calls and finish == "stop":
            finish = "tool_calls"
        return Chunk(0, "", [], finish, self._ending.get("stop_sequence"), tool_calls=calls or None)

    def _count(self, update: Json | None) -> None:
        """Counts are cumulative, and an event may leave out those that have not changed."""
        used, usage = self._used, self._usage
        used.update({name: count for name, count in (update or {}).items() if count is not None})
        usage.prompt_tokens = sum(used.get(name, 0) for name in _PROMPT_COUNTS)
        usage.cached_tokens = used.get("cache_read_input_tokens", 0)
        usage.completion_tokens = used.get("output_tokens", 0)
        usage.reasoning_tokens = used.get("output_tokens_details", {}).get("thinking_tokens", 0)


def _words(piece: Json) -> list[Chunk]:
    text, thinking = piece.get("text") or "", piece.get("thinking") or ""
    return [Chunk(0, text, [], reasoning=thinking)] if text or thinking else []
