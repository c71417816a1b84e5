"""One generation over HTTP, from the request's first byte to the reply's last."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.api.dialect import GenerationBody, Writer
from endturn.api.intake import check_limits, receive_body
from endturn.api.outbox import Outbox
from endturn.api.routing import routed
from endturn.api.service import Service
from endturn.api.visit import Visit, visit_of
from endturn.chunk import Chunk
from endturn.generation.reply import Reply
from endturn.request import Request
from endturn.tasks import take_turns

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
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
                request = routed(body.to_request(visit.objections), body, visit, service.backend)
                check_limits(request, service.settings.limits)
                return request

            visit.end_if_client_leaves()
            request = await received.run(translate)
            if model in service.backend.adapters:
                request = replace(request, adapter=model)
            held.enter_context(service.sequences.borrow(request.sequences))
            held.enter_context(service.metrics.running.track_inprogress())
            await take_turns()
            reply = await service.backend.start(request, visit.objections, heavy=received.heavy)
            reply.hides_reasoning = not body.include_reasoning
            return reply, body.writer(model, reply, request.routing.request_id), request.stream

    async def _stream(self, visit: Visit, reply: Reply, writer: Writer) -> None:
        await visit.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        visit.error_event = writer.error_event
        meter, closing, has_spoken = _Meter(self._service, visit), b"", False

        def forward(chunk: Chunk) -> None:
            nonlocal closing, has_spoken
            meter.count(chunk)
            events = writer.events(chunk)
            if chunk.finish_reason and len(visit.finish_reasons) == reply.choices:
                closing = events  # These go out in one write with the stream's end.
            elif events:
                outbox.put(events, not has_spoken)
                has_spoken = has_spoken or bool(chunk.text or chunk.reasoning)

        with Outbox(self._service.courier, visit.connection.transport) as outbox:
            await reply.run(forward)
            body = outbox.take() + closing + writer.last_events()
        await visit.send({"type": "http.response.body", "body": body})

    async def _answer(self, visit: Visit, reply: Reply, writer: Writer) -> None:
        choices = await reply.collect(_Meter(self._service, visit).count)

        def write() -> bytes:
            return to_json(writer.whole(choices))

        scored = sum(len(c.logprobs or ()) + len(c.prompt_logprobs or ()) for c in choices)
        body = await asyncio.to_thread(write) if scored > _HEAVY_LOGPROBS else write()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await visit.send({"type": "http.response.start", "status": 200, "headers": headers})
        await visit.send({"type": "http.response.body", "body": body})


class _Meter:
    """Reads the clock only at a choice's first and last chunk."""

    __slots__ = ("_began", "_service", "_tokens_since", "_visit")

    def __init__(self, service: Service, visit: Visit) -> None:
        self._visit = visit
        self._service = service
        self._began: dict[int, float] = {}
        self._tokens_since: dict[int, int] = {}

    def count(self, chunk: Chunk) -> None:
        index, visit = chunk.index, self._visit
        if index in self._began:
            self._tokens_since[index] += len(chunk.token_ids) or 1
        else:
            self._began[index], self._tokens_since[index] = time.perf_counter(), 0
            self._service.is_warm = True
            visit.first_token_after = visit.first_token_after or self._began[index] - visit.started
        if chunk.finish_reason:
            visit.finish_reasons.append(chunk.finish_reason)
            if tokens := self._tokens_since[index]:
                seconds = time.perf_counter() - self._began[index]
                self._service.metrics.inter_token.observe(seconds / tokens)
