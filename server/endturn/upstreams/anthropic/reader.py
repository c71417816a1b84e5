"""Reads Anthropic's event stream into chunks."""

import json
from collections.abc import Mapping

from endturn.core.chunk import PAUSED, Chunk, FinishReason, Usage
from endturn.upstreams.tool_calls import CallQueue, UpstreamCall
from endturn.upstreams.transport import Json, UpstreamError, text_in

_FINISHES: Mapping[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    PAUSED: "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
# Anthropic's `input_tokens` leaves out the tokens that were read from or written to the cache.
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesReader:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._used: Json = {}
        self._ending: Json = {}
        self._queue = CallQueue()
        self._calls: dict[int, UpstreamCall] = {}
        self._reasoning: dict[int, Json] = {}

    def feed(self, event: Json) -> list[Chunk]:
        match event["type"]:
            case "message_start":
                self._count(event["message"].get("usage"))
            case "content_block_start":
                return self._open(event["index"], event["content_block"])
            case "content_block_delta":
                return self._extend(event["index"], event["delta"])
            case "content_block_stop":
                block = self._reasoning.pop(event["index"], {})
                if block.get("signature") or block.get("data"):
                    return [Chunk(0, "", [], signed_thoughts=[block])]
            case "message_delta":
                self._ending = event["delta"]
                self._count(event.get("usage"))
            case "message_stop":
                return [self._finish()]
        return []

    def _open(self, index: int, block: Json) -> list[Chunk]:
        if block["type"] == "tool_use":
            call = self._calls[index] = self._queue.add(block["id"], block["name"])
            if block.get("input"):  # Gateways that do not stream arguments put them here.
                call.extend(json.dumps(block["input"], ensure_ascii=False))
        elif block["type"] in ("thinking", "redacted_thinking"):
            self._reasoning[index] = dict(block)
        return self._text_chunks(block)

    def _extend(self, index: int, delta: Json) -> list[Chunk]:
        if call := self._calls.get(index):
            call.extend(delta.get("partial_json") or "")
        elif block := self._reasoning.get(index):
            for field in delta.keys() & {"thinking", "signature"}:
                block[field] = (block.get(field) or "") + delta[field]
        return self._text_chunks(delta)

    def _text_chunks(self, piece: Json) -> list[Chunk]:
        text, thinking = text_in(piece, "text"), text_in(piece, "thinking")
        self._queue.pass_on(chunk := Chunk(0, text, [], reasoning=thinking))
        return [chunk] if chunk.text or chunk.reasoning or chunk.call_deltas else []

    def _finish(self) -> Chunk:
        reason = self._ending.get("stop_reason", "")
        if reason == "schema_enforcement_failed":
            raise UpstreamError("The upstream could not make the answer follow its schema.")
        if reason not in _FINISHES:
            raise UpstreamError("The upstream gave up on the answer.")
        stop = PAUSED if reason == PAUSED else self._ending.get("stop_sequence")
        self._queue.finish(chunk := Chunk(0, "", [], _FINISHES[reason], stop))
        return chunk

    def _count(self, update: Json | None) -> None:
        """Update the usage. Counts are cumulative, and an event may omit the unchanged ones."""
        used, usage = self._used, self._usage
        used.update({name: count for name, count in (update or {}).items() if count is not None})
        usage.prompt_tokens = sum(used.get(name, 0) for name in _PROMPT_COUNTS)
        usage.cached_tokens = used.get("cache_read_input_tokens", 0)
        usage.cache_write_tokens = used.get("cache_creation_input_tokens", 0)
        usage.completion_tokens = used.get("output_tokens", 0)
        usage.reasoning_tokens = used.get("output_tokens_details", {}).get("thinking_tokens", 0)
