"""One generation over HTTP, from the request's first byte to the reply's last."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.api.dialect import GenerationBody, Writer
from endturn.api.errors import ClientGoneError
from endturn.api.intake import check_limits, receive_body
from endturn.api.service import Service
from endturn.api.visit import Visit, visit_of
from endturn.chunk import Chunk, join_chunks
from endturn.generation.reply import Reply
from endturn.request import Request

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
# With fewer, the cost of a write for each token does not matter.
_MANY_STREAMS = 16
# Writing out the logprobs of this many tokens takes long enough for other streams to notice.
_HEAVY_LOGPROBS = 256


class Exchange(Response):
    """A response that drives the connection itself, so no framework code runs per token."""

    def __init__(self, service: Service, shape: type[GenerationBody]) -> None:
        self.background = None
        self._service = service
        self._shape = shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = visit_of(scope)
        with ExitStack() as held:
            reply, writer, stream = await self._start(visit, receive, held)
            visit.usage = reply.usage
            try:
                await (self._stream if stream else self._answer)(visit, reply, writer)
            finally:
                visit.stop_interruptions()
                await reply.aclose()

    async def _start(
        self, visit: Visit, receive: Receive, held: ExitStack
    ) -> tuple[Reply, Writer, bool]:
        """Everything that can be refused. The body is free to go once this returns."""
        service = self._service
        async with receive_body(self._shape, service, visit, receive) as received:
            body = received.body
            model = service.find_model(body.model)

            def translate() -> Request:
                request = body.to_request(visit.objections)
                check_limits(request, service.settings.limits)
                return request

            held.enter_context(watching_for_disconnect(visit, receive))
            request = await received.run(translate)
            if model in service.backend.adapters:
                request = replace(request, adapter=model)
            held.enter_context(service.sequences.borrow(request.sequences))
            held.enter_context(service.metrics.running.track_inprogress())
            reply = await service.backend.start(request, visit.objections, heavy=received.heavy)
            return reply, body.writer(model, reply), request.stream

    async def _stream(self, visit: Visit, reply: Reply, writer: Writer) -> None:
        await visit.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        visit.error_event = writer.error_event
        service = self._service
        send, meter = visit.send_directly, _Meter(service, visit)
        # A margin, since waking up and writing take time too.
        pause = 0.9 * service.settings.max_stream_delay_ms / 1000 if reply.choices == 1 else 0
        events = b""
        service.open_streams += 1
        try:
            async for chunk in reply:
                seconds_a_token = meter.count(chunk)
                events = writer.events(chunk)
                if len(visit.finish_reasons) == reply.choices:
                    break  # These go out in one write with the stream's end.
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    if seconds_a_token < pause and service.open_streams >= _MANY_STREAMS:
                        await asyncio.sleep(pause)  # The engine joins what comes meanwhile.
        finally:
            service.open_streams -= 1
        await send({"type": "http.response.body", "body": events + writer.last_events()})

    async def _answer(self, visit: Visit, reply: Reply, writer: Writer) -> None:
        meter = _Meter(self._service, visit)
        pieces: list[list[Chunk]] = [[] for _ in range(reply.choices)]
        async for chunk in reply:
            meter.count(chunk)
            pieces[chunk.index].append(chunk)
        choices = [join_chunks(chunks) for chunks in pieces if chunks]

        def write() -> bytes:
            return to_json(writer.whole(choices))

        scored = sum(len(c.logprobs or ()) + len(c.prompt_logprobs or ()) for c in choices)
        body = await asyncio.to_thread(write) if scored > _HEAVY_LOGPROBS else write()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await visit.send({"type": "http.response.start", "status": 200, "headers": headers})
        await visit.send_directly({"type": "http.response.body", "body": body})


class _Meter:
    __slots__ = ("_last_seen", "_observe", "_visit")

    def __init__(self, service: Service, visit: Visit) -> None:
        self._visit = visit
        self._observe = service.metrics.inter_token.observe
        self._last_seen: dict[int, float] = {}

    def count(self, chunk: Chunk) -> float:
        """Gives the time that each of its tokens took, which is unknown for the first chunk."""
        now, visit, pace = time.perf_counter(), self._visit, math.inf
        if (before := self._last_seen.get(chunk.index)) is not None:
            pace = (now - before) / (len(chunk.token_ids) or 1)
            self._observe(pace)
        elif visit.first_token_after is None:
            visit.first_token_after = now - visit.started
        self._last_seen[chunk.index] = now
        if chunk.finish_reason:
            visit.finish_reasons.append(chunk.finish_reason)
        return pace


@contextmanager
def watching_for_disconnect(visit: Visit, receive: Receive) -> Iterator[None]:
    async def watch() -> None:
        await receive()  # With the body read, the only message left is the disconnect.
        visit.interrupt(ClientGoneError())

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
