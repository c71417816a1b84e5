"""The Responses reply. A whole one is what the events of a streamed one add up to."""

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from endturn.core.chunk import CallDelta, Chunk, Usage
from endturn.core.errors import RequestError
from endturn.dialects.base import named_event
from endturn.dialects.errors import openai_error
from endturn.dialects.openai_common import content_logprobs
from endturn.dialects.responses.call_items import FunctionCallWriter, call_writer
from endturn.dialects.responses.items import Compaction
from endturn.dialects.responses.stored import Json, new_id
from endturn.dialects.responses.toolbox import Address

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# vLLM writes these as null unless they have a value, and programs index them.
_UNASKED = dict.fromkeys(
    (
        *("kv_transfer_params", "ec_transfer_params", "input_messages", "output_messages"),
        *("prompt", "prompt_cache_retention"),
    )
)


def last_event(response: Json, number: int) -> bytes:
    """Return the event that ends a response's stream. There is no event for a cancellation."""
    kind = "incomplete" if response["status"] == "cancelled" else response["status"]
    event = {"type": f"response.{kind}", "response": response}
    return named_event({**event, "sequence_number": number})


def error_fields(error: RequestError) -> Json:
    fields = {"code": error.code, "message": str(error), "param": error.param}
    # The SDK raises only at an event that has an `error` key.
    return {"type": "error", **fields, **openai_error(error)}


class ResponsesWriter:
    """Builds a response's output items from chunks, and emits the events that describe them."""

    def __init__(
        self, settings: Json, usage: Usage, addresses: Mapping[str, Address], *, compacts: bool
    ) -> None:
        """`settings` go in the response. With `compacts`, the answer is one summary item."""
        self.id: str = settings["id"]
        self._usage = usage
        self._addresses = addresses
        self._summary: list[str] | None = [] if compacts else None
        self._output: list[Json] = []
        self.response: Json = {
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "queued" if settings.get("background") else "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            **_UNASKED,
            **settings,
        }
        # Open Responses requires a usage in every event, and OpenAI's schema allows no null.
        self.finished()
        self.log: bytearray | None = None
        """If it is set, each event is also added to it."""
        self._numbers = itertools.count()
        self._call: FunctionCallWriter | None = None
        self._streamed_calls: set[str] = set()
        self._begun = False
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    def whole(self, choices: list[Chunk]) -> Json:
        for _ in self._take(replace(choices[0], call_deltas=None)):
            pass
        return self.finished()

    def events(self, chunk: Chunk) -> bytes:
        # Each event is written before the next one changes the objects that they share.
        return b"".join(map(self._write, self._take(chunk)))

    def keep_alive(self) -> bytes:
        # A comment does not reset Codex's timeout, and strict clients refuse unknown events.
        opening = self.events(Chunk(0, "", []))
        return opening or self._write({"type": "response.in_progress", "response": self.response})

    def last_events(self) -> bytes:
        return last_event(self.finished(), next(self._numbers))

    def error_event(self, error: RequestError) -> bytes:
        failure = {"code": "server_error", "message": str(error)}
        response = self.finished() | {"status": "failed", "error": failure}
        return self._write(error_fields(error)) + last_event(response, next(self._numbers))

    def abort(self, status: Literal["cancelled", "failed"], reason: str) -> None:
        """End the response early, with the output so far. Only a failure shows the `reason`."""
        if self._call:  # It keeps no arguments, so nobody can run it.
            self._call, self._output[-1]["status"] = None, "incomplete"
        for _ in self._close("incomplete"):
            pass
        error = {"code": "server_error", "message": reason} if status == "failed" else None
        self.response.update(status=status, error=error)

    def finished(self) -> Json:
        """Return the response with its usage brought up to date."""
        usage = self._usage
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return self.response

    def _write(self, event: Json) -> bytes:
        written = named_event({**event, "sequence_number": next(self._numbers)})
        if self.log is not None:
            self.log += written
        return written

    def _take(self, chunk: Chunk) -> Iterator[Json]:
        """Add the chunk to the response, and yield the events for it."""
        if not self._begun:
            self._begun = True
            yield {"type": "response.created", "response": self.response}
            self.response["status"] = "in_progress"
            yield {"type": "response.in_progress", "response": self.response}
        if self._summary is None:
            yield from self._content(chunk)
        else:
            self._summary.append(chunk.text)
            if chunk.finish_reason:
                packed = Compaction.pack("".join(self._summary))
                yield from self._add("compaction", encrypted_content=packed)
                yield self._done(status="completed")
        if chunk.finish_reason:
            reason = _INCOMPLETE.get(chunk.finish_reason)
            self.response["status"] = "incomplete" if reason else "completed"
            self.response["incomplete_details"] = reason and {"reason": reason}
            self.response["completed_at"] = None if reason else int(time.time())
            if chunk.has_looped:
                self.response["stop_reason"] = chunk.stop_reason
            self.response |= chunk.transfer_params or {}
            yield from self._close(self.response["status"])

    def _content(self, chunk: Chunk) -> Iterator[Json]:
        steps = iter(chunk.call_deltas or ())
        while self._call and (step := next(steps, None)):  # Any text comes after the open call.
            yield from self._step(step)
        if chunk.reasoning:
            yield from self._extend("reasoning", chunk.reasoning, {})
        logprobs = content_logprobs(chunk.logprobs) if chunk.logprobs else []
        self._logprobs += logprobs
        if chunk.text:
            yield from self._extend("message", chunk.text, {"logprobs": logprobs})
        for step in steps:
            yield from self._step(step)
        for call in chunk.tool_calls or ():
            if call.id not in self._streamed_calls:
                yield from self._begin_call(call.id, call.name)
                yield from self._extend_call(call.arguments)
                yield from self._end_call()
        if chunk.finish_reason and not self._output:
            yield from self._extend("message", "", {"logprobs": logprobs})

    def _step(self, step: CallDelta) -> Iterator[Json]:
        match step.kind:
            case "begin":
                self._streamed_calls.add(step.id)
                yield from self._begin_call(step.id, step.name)
            case "arguments":
                yield from self._extend_call(step.arguments)
            case "end":
                yield from self._end_call()
            case "abandon":
                # Agents run any call that has a `done` event, whatever its status. The SDK raises
                # if it is missing from the output too, so there it stays, without its arguments.
                self._call, self._output[-1]["status"] = None, "incomplete"

    def _extend(self, kind: str, text: str, extra: Json) -> Iterator[Json]:
        if self._open is None or self._open["type"] != kind:
            own: Json = (
                {"role": "assistant", "phase": None} if kind == "message" else {"summary": []}
            )
            yield from self._add(kind, **own, content=[])
            self._open = self._output[-1]
            yield self._event("content_part.added", content_index=0, part=self._part(kind, "", []))
        self._pieces.append(text)
        yield self._event(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, **extra)

    def _begin_call(self, call_id: str, name: str) -> Iterator[Json]:
        call = self._call = call_writer(self._addresses.get(name) or Address("function", name))
        yield from self._add(call.TYPE, call_id=call_id, **call.begin())

    def _extend_call(self, fragment: str) -> Iterator[Json]:
        assert self._call
        return (self._event(kind, **fields) for kind, fields in self._call.extend(fragment))

    def _end_call(self) -> Iterator[Json]:
        assert self._call
        (events, final), self._call = self._call.end(), None
        yield from (self._event(kind, **fields) for kind, fields in events)
        yield self._done(**final, status="completed")

    def _add(self, kind: str, /, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._output.append({"id": new_id(kind), "type": kind, **fields, "status": "in_progress"})
        yield self._item_event("added")

    def _close(self, status: str) -> Iterator[Json]:
        """Finish the open message or reasoning item, if there is one."""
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
        return self._item_event("done")

    def _item_event(self, step: str) -> Json:
        kind = f"response.output_item.{step}"
        return {"type": kind, "output_index": len(self._output) - 1, "item": self._output[-1]}

    def _event(self, kind: str, /, **fields: Any) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return {"type": f"response.{kind}", **place, **fields}

    @staticmethod
    def _part(kind: str, text: str, logprobs: list[Json]) -> Json:
        extra = {"annotations": [], "logprobs": logprobs} if kind == "message" else {}
        return {"type": _PART_TYPES[kind], "text": text, **extra}
