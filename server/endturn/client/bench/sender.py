"""Sends the benchmark's requests, times their replies, and records a sample for each."""

import asyncio
import itertools
from array import array
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import aiohttp
from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from endturn.client.bench.report import Sample
from endturn.client.bench.target import Target
from endturn.client.bench.workload import BenchRequest, Load, apply_load
from endturn.client.endpoint import authorization
from endturn.core.errors import first_line

_STALL_CHECK_SECONDS = 0.05


class _FailedError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


# Events are typed dicts, since building a model for each token would double the cost of reading it.
class _Delta(TypedDict, total=False):
    content: Any
    reasoning: Any
    reasoning_content: Any
    refusal: Any
    tool_calls: Any


class _EventChoice(TypedDict, total=False):
    index: int
    delta: _Delta | None
    text: str | None
    token_ids: Any
    finish_reason: str | None


class _PromptDetails(TypedDict, total=False):
    cached_tokens: int | None


class _TokenCounts(TypedDict, total=False):
    prompt_tokens: int | None
    completion_tokens: int | None
    prompt_tokens_details: _PromptDetails | None


class _Event(TypedDict, total=False):
    choices: list[_EventChoice] | None
    usage: _TokenCounts | None
    error: Any
    object: str | None


_parse = TypeAdapter(_Event).validator.validate_json


class ReplyTimer:
    """Reads one reply, and notes when its text arrived, how it ended and its token counts."""

    __slots__ = ("_failing", "_rest", "finishes", "first", "gaps", "last", "usage")

    def __init__(self) -> None:
        self.first: dict[int, float] = {}
        """When each choice's first text arrived."""
        self.last: dict[int, float] = {}
        self.finishes: dict[int, str] = {}
        self.gaps = array("f")
        self.usage: _TokenCounts = {}
        self._rest = b""
        self._failing = False

    def feed(self, data: bytes, now: float) -> None:
        """Read the next bytes of an event stream, which may be split anywhere."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                if (payload := line[5:].strip()) and payload != b"[DONE]":
                    self.read_event(payload, now)
            elif line.startswith(b"event:"):
                self._failing = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):  # llama.cpp reports errors this way.
                raise _FailedError("stream_error", line[6:].decode(errors="replace"))

    def check(self, choices: int) -> None:
        """Raise unless every requested choice ended properly."""
        if not self.finishes or self.first.keys() - self.finishes.keys():
            raise _FailedError("cut_short", "the reply ended without a finish_reason")
        if bad := {"error", "abort"}.intersection(self.finishes.values()):
            raise _FailedError("aborted", f"the finish_reason is '{min(bad)}'")
        if len(self.finishes) != choices:
            raise _FailedError("wrong_choices", f"n is {choices}, but got {len(self.finishes)}")

    def seconds_per_token(self) -> float | None:
        """Return the mean time per token after each choice's first, however events group them."""
        later_tokens = (self.usage.get("completion_tokens") or 0) - len(self.finishes)
        spent = sum(self.last[index] - first for index, first in self.first.items())
        return spent / later_tokens if spent and later_tokens > 0 else None

    def read_event(self, payload: bytes, now: float | None) -> None:
        """Read one event, or with no `now` a whole reply, which has no times to note."""
        try:
            event: _Event = _parse(payload)
        except ValidationError:
            kind = "stream_error" if self._failing else "malformed"
            raise _FailedError(kind, payload.decode(errors="replace")) from None
        if self._failing or event.get("error") or event.get("object") == "error":
            raise _FailedError("stream_error", payload.decode(errors="replace"))
        if usage := event.get("usage"):
            self.usage = usage
        for choice in event.get("choices") or ():
            index, delta = choice.get("index", 0), choice.get("delta")
            has_text = any(delta.values()) if delta else choice.get("text")
            if now is not None and (has_text or choice.get("token_ids")):
                if index not in self.first:
                    self.first[index] = now
                elif now > self.last[index]:  # Events that arrive together count as one.
                    self.gaps.append(now - self.last[index])
                self.last[index] = now
            if reason := choice.get("finish_reason"):
                self.finishes[index] = reason
                if now is not None:  # The end token has no text, but usage counts it.
                    self.last[index] = now


def open_session(target: Target, timeout: float | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Close idle connections before a server does (uvicorn at 5 s), which would fail a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),  # A balancer would pin all clients to one replica.
        headers={
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",  # A compressor holds tokens back.
            **authorization(target.api_key),
        },
    )


class Sender:
    """Sends requests to the target's URLs in turn, and collects their measurements."""

    def __init__(
        self, http: aiohttp.ClientSession, target: Target, requests: Iterator[BenchRequest]
    ) -> None:
        self._http = http
        self._target = target
        self._urls = itertools.cycle(target.urls)
        self._requests = requests
        self.start = perf_counter()
        self.samples: list[Sample] = []
        self.gaps = array("f")
        self.stalls = array("f")
        self.failed = 0
        self.messages: dict[str, str] = {}
        """The first message of each kind of error."""
        self.ignored: set[str] = set()
        """The values of X-Endturn-Ignored that the server sent."""

    async def run(self, load: Load) -> None:
        self.start = perf_counter()
        watch = asyncio.create_task(self._watch_for_stalls())
        try:
            await apply_load(load, self._send, self.start)
        finally:
            watch.cancel()

    async def _watch_for_stalls(self) -> None:
        """Record how late a timer fires. Tokens are read as late, which CPU time does not show."""
        while True:
            due = perf_counter() + _STALL_CHECK_SECONDS
            await asyncio.sleep(_STALL_CHECK_SECONDS)
            self.stalls.append(max(perf_counter() - due, 0))

    async def _send(self, due: float | None) -> bool:
        request, reply = next(self._requests), ReplyTimer()
        sent = perf_counter()
        outcome = "ok"
        try:
            await self._exchange(request, reply)
            reply.check(request.choices)
        except (_FailedError, aiohttp.ClientError, OSError) as error:
            outcome, message = _classify(error)
            self.failed += 1
            if outcome not in self.messages:
                self.messages[outcome] = self._target.quote(message)
        except asyncio.CancelledError:
            outcome = "unfinished"
            raise
        finally:
            self._record(request, reply, outcome, due or sent, sent)
        return outcome == "ok"

    async def _exchange(self, request: BenchRequest, reply: ReplyTimer) -> None:
        url = next(self._urls)
        async with self._http.post(url, data=request.body, allow_redirects=False) as response:
            if response.status != 200:
                body = await response.text(errors="replace")
                raise _FailedError(f"http_{response.status}", body or response.reason or "")
            if ignored := response.headers.get("X-Endturn-Ignored"):
                self.ignored.add(self._target.quote(ignored))
            if response.content_type != "text/event-stream":
                reply.read_event(await response.read(), now=None)
                return
            while data := await response.content.readany():
                reply.feed(data, perf_counter())
            reply.feed(b"\n", perf_counter())

    def _record(
        self, request: BenchRequest, reply: ReplyTimer, outcome: str, due: float, sent: float
    ) -> None:
        now, usage, per_token = perf_counter(), reply.usage, reply.seconds_per_token()
        if outcome == "ok":
            self.gaps.extend(reply.gaps)
        self.samples.append(
            Sample(
                row=request.row,
                outcome=outcome,
                start_ms=_ms(due - self.start),
                lag_ms=_ms(sent - due),
                ttft_ms=_ms(min(reply.first.values()) - due) if reply.first else None,
                tpot_ms=per_token and _ms(per_token),
                latency_ms=_ms(now - due),
                prompt_tokens=usage.get("prompt_tokens"),
                cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
                output_tokens=usage.get("completion_tokens"),
                finish_reasons=tuple(map(self._target.quote, reply.finishes.values())),
            )
        )


def _classify(error: Exception) -> tuple[str, str]:
    match error:
        case _FailedError():
            return error.kind, str(error)
        case aiohttp.ClientConnectorError():
            return "connect", first_line(error)
        case TimeoutError():
            return "timeout", "the reply took longer than request_timeout_s"
        case aiohttp.ClientPayloadError():
            return "cut_short", "the connection closed in the middle of the reply"
        case _:
            return "disconnected", str(error) or type(error).__name__


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 4)
