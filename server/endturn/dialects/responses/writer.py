"""The Responses reply. A whole one is what the events of a streamed one add up to."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from endturn.chunk import Chunk, ToolCall, Usage
from endturn.dialects.base import named_event
from endturn.dialects.errors import openai_error
from endturn.dialects.openai_common import content_logprobs
from endturn.errors import RequestError

Json = dict[str, Any]

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesWriter:
    def __init__(self, settings: Json, usage: Usage, reply_id: str) -> None:
        self._usage = usage
        self._output: list[Json] = []
        self._response: Json = {
            "id": reply_id or _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "metadata": {},
            "output": self._output,
            **settings,
        }
        self._numbers = itertools.count()
        self._begun = False
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    def whole(self, choices: list[Chunk]) -> Json:
        for _ in self._take(choices[0]):
            pass
        return self._finished()

    def events(self, chunk: Chunk) -> bytes:
        # Each event is written before the next one changes the objects that they share.
        return b"".join(map(self._write, self._take(chunk)))

    def keep_alive(self) -> bytes:
        # Codex does not count a comment, and strict clients refuse an event of an unknown type.
        opening = self.events(Chunk(0, "", []))
        return opening or self._write({"type": "response.in_progress", "response": self._response})

    def last_events(self) -> bytes:
        response = self._finished()
        return self._write({"type": f"response.{response['status']}", "response": response})

    def error_event(self, error: RequestError) -> bytes:
        failure = {"code": "server_error", "message": str(error)}
        response = self._response | {"status": "failed", "error": failure}
        fields = {"code": error.code, "message": str(error), "param": error.param}
        # The SDK raises only at an event that has an `error` key.
        return self._write({"type": "error", **fields, **openai_error(error)}) + self._write(
            {"type": "response.failed", "response": response}
        )

    def _write(self, event: Json) -> bytes:
        return named_event({**event, "sequence_number": next(self._numbers)})

    def _take(self, chunk: Chunk) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield {"type": "response.created", "response": self._response}
            yield {"type": "response.in_progress", "response": self._response}
        if chunk.reasoning:
            yield from self._extend("reasoning", chunk.reasoning, {})
        logprobs = content_logprobs(chunk.logprobs) if chunk.logprobs else []
        self._logprobs += logprobs
        is_empty = chunk.finish_reason and not (self._output or chunk.tool_calls)
        if chunk.text or is_empty:
            yield from self._extend("message", chunk.text, {"logprobs": logprobs})
        for call in chunk.tool_calls or ():
            yield from self._call(call)
        if chunk.finish_reason:
            reason = _INCOMPLETE.get(chunk.finish_reason)
            self._response["status"] = "incomplete" if reason else "completed"
            self._response["incomplete_details"] = reason and {"reason": reason}
            self._response |= chunk.transfer_params or {}
            yield from self._close(self._response["status"])

    def _extend(self, kind: str, text: str, extra: Json) -> Iterator[Json]:
        if self._open is None or self._open["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            item = {"id": _new_id("msg" if kind == "message" else "rs"), "type": kind, **own}
            yield from self._add(item | {"content": []})
            self._open = self._output[-1]
            yield self._event("content_part.added", content_index=0, part=self._part(kind, "", []))
        self._pieces.append(text)
        yield self._event(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, **extra)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        yield from self._add(item | {"arguments": ""})
        yield self._event("function_call_arguments.delta", delta=call.arguments)
        yield self._event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._done(arguments=call.arguments, status="completed")

    def _add(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        self._output.append(item | {"status": "in_progress"})
        index = len(self._output) - 1
        yield {
            "type": "response.output_item.added",
            "output_index": index,
            "item": self._output[-1],
        }

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        kind, text = self._open["type"], "".join(self._pieces)
        part = self._part(kind, text, self._logprobs)
        extra = {"logprobs": self._logprobs} if kind == "message" else {}
        yield self._event(f"{_PART_TYPES[kind]}.done", content_index=0, text=text, **extra)
        yield self._event("content_part.done", content_index=0, part=part)
        yield self._done(content=[part], status=status)
        self._open, self._pieces = None, []

    def _done(self, **final: Any) -> Json:
        self._output[-1].update(final)
        index = len(self._output) - 1
        return {
            "type": "response.output_item.done",
            "output_index": index,
            "item": self._output[-1],
        }

    def _event(self, kind: str, /, **fields: Any) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return {"type": f"response.{kind}", **place, **fields}

    @staticmethod
    def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
        extra = {"annotations": [], "logprobs": logprobs} if kind == "message" else {}
        return {"type": _PART_TYPES[kind], "text": text, **extra}

    def _finished(self) -> Json:
        usage = self._usage
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return self._response


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
