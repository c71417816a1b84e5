"""The Messages reply."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from endturn.core.chunk import PAUSED, CallDelta, Chunk, ToolCall
from endturn.core.errors import RequestError
from endturn.core.reply import Reply
from endturn.core.tool_call_stream import split_steps
from endturn.dialects.base import named_event
from endturn.dialects.errors import anthropic_error

Json = dict[str, Any]

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}


class MessagesWriter:
    """Writes a Messages reply, whole or as a stream of content block events."""

    def __init__(self, model: str, reply: Reply, reply_id: str) -> None:
        self._usage = reply.usage
        self._stops = reply.params.stop
        self.id = reply_id or f"msg_{secrets.token_hex(16)}"
        self._head = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._extra_fields: Json = {}
        if reply.applied_edits is not None:
            self._extra_fields["context_management"] = {"applied_edits": reply.applied_edits}
        self._begun = False
        self._index = -1
        self._open: str | None = None

    def whole(self, choices: list[Chunk]) -> Json:
        [chunk] = choices
        blocks = [_block("thinking", chunk.reasoning)] if chunk.reasoning else []
        blocks = list(chunk.signed_thoughts or blocks)
        if chunk.text or not (blocks or chunk.tool_calls):
            blocks.append(_block("text", chunk.text))
        blocks += [_tool_use(call, json.loads(call.arguments)) for call in chunk.tool_calls or ()]
        ending = _ending(chunk, self._stops)
        message = {**self._head, "content": blocks, **ending, "usage": self._token_usage()}
        return message | self._extra_fields | (chunk.transfer_params or {})

    def events(self, chunk: Chunk) -> bytes:
        return b"".join(map(named_event, self._events_for(chunk)))

    def keep_alive(self) -> bytes:
        return self.events(Chunk(0, "", [])) + named_event({"type": "ping"})

    def last_events(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._ending, "usage": self._token_usage()}
        return named_event(delta | self._extra_fields) + named_event({"type": "message_stop"})

    def error_event(self, error: RequestError) -> bytes:
        return named_event(anthropic_error(error))

    def _events_for(self, chunk: Chunk) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            message = {**self._head, "content": [], **self._ending, "usage": self._token_usage()}
            yield {"type": "message_start", "message": message}
        earlier, later = split_steps(chunk) if chunk.call_deltas else ((), ())
        yield from self._call_events(earlier)
        if chunk.reasoning:
            yield from self._extend("thinking", chunk.reasoning)
        for block in chunk.signed_thoughts or ():
            yield from self._signature_events(block)
        if chunk.text or (chunk.finish_reason and self._index < 0 and not later):
            yield from self._extend("text", chunk.text)
        yield from self._call_events(later)
        if chunk.finish_reason:
            self._ending = _ending(chunk, self._stops)
            self._extra_fields |= chunk.transfer_params or {}
            yield from self._stop_block()

    def _call_events(self, steps: Sequence[CallDelta]) -> Iterator[Json]:
        for step in steps:
            if step.kind == "begin":
                yield from self._start_block(_tool_use(step, {}))
            elif step.kind == "arguments":
                yield self._delta({"type": "input_json_delta", "partial_json": step.arguments})
            else:
                yield from self._stop_block()

    def _signature_events(self, block: Json) -> Iterator[Json]:
        if block["type"] != "thinking":
            yield from self._start_block(block)
        else:
            if self._open != "thinking":
                yield from self._start_block(_block("thinking", ""))
            yield self._delta({"type": "signature_delta", "signature": block["signature"]})
        yield from self._stop_block()

    def _extend(self, kind: str, text: str) -> Iterator[Json]:
        if self._open != kind:
            yield from self._start_block(_block(kind, ""))
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _stop_block(self) -> Iterator[Json]:
        if self._open:
            self._open = None
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _token_usage(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text, **({"signature": ""} if kind == "thinking" else {})}


def _tool_use(call: ToolCall | CallDelta, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(chunk: Chunk, stops: Sequence[str]) -> Json:
    """Return the fields that say why the message ended."""
    if chunk.has_looped:  # The SDKs' types allow no new stop_reason, but do keep a new field.
        return {"stop_reason": "max_tokens", "stop_sequence": None, "stop_cause": chunk.stop_reason}
    if chunk.stop_reason in stops:
        return {"stop_reason": "stop_sequence", "stop_sequence": chunk.stop_reason}
    if chunk.stop_reason == PAUSED:
        return {"stop_reason": PAUSED, "stop_sequence": None}
    return {"stop_reason": _STOP_REASONS[chunk.finish_reason or "stop"], "stop_sequence": None}
