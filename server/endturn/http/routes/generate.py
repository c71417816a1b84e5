"""One generation over HTTP, from the request's first byte to the reply's last."""
# MERGED: The headers and fields with which vLLM's routers steer a request.
# MERGED: What a body would do on its own route, with nothing generated.

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.backends.base import Backend
from endturn.backends.models import Served
from endturn.core.chunk import Chunk
from endturn.core.errors import RequestError, shorten
from endturn.core.reply import Reply
from endturn.core.request import Request, Routing
from endturn.dialects.base import GenerationBody, Writer
from endturn.http.body import check_limits, receive_body
from endturn.http.context import RequestContext, context_of
from endturn.http.routes.responses import Saver, saver_for
from endturn.http.state import ServerState
from endturn.http.transport.stream_buffer import StreamBuffer
from endturn.serving import Caller, explain_request, start_reply

_PRIORITY, _RANK = "X-Vllm-Priority", "X-Data-Parallel-Rank"
_MAX_ID_LENGTH = 1024


def routed(
    request: Request, body: GenerationBody, context: RequestContext, backend: Backend
) -> Request:
    """As in vLLM, a header outranks the body, since a proxy adds it."""
    headers = context.headers

    def text(name: bytes) -> str:
        return headers.get(name, b"")[:_MAX_ID_LENGTH].decode("latin-1")

    if priority := text(b"x-vllm-priority"):
        if "priority" in backend.supported:
            update = {"priority": _number(_PRIORITY, priority)}
            request = replace(request, params=request.params.model_copy(update=update))
        else:
            context.objections.ignore(_PRIORITY)
    rank = text(b"x-data-parallel-rank")
    request_id = text(b"x-request-id") or body.request_id
    routing = Routing(
        request_id and body.ID_PREFIX + request_id,
        body.session_id or text(b"x-session-id") or None,
        _number(_RANK, rank) if rank else None,
        {name: value for name in ("traceparent", "tracestate") if (value := text(name.encode()))},
        context.cache_scope,
    )
    return replace(request, routing=routing)


def _number(header: str, text: str) -> int:
    digits = text.removeprefix("-")
    if not (digits.isascii() and digits.isdecimal() and -(2**31) <= int(text) < 2**31):
        raise RequestError(header, f"must be a whole number of 32 bits, not '{shorten(text)}'.")
    return int(text)


STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
# Writing out the logprobs of this many tokens takes long enough for other streams to notice.
_HEAVY_LOGPROBS = 256


class GenerationRoute(Response):
    """A response that drives the connection itself, so no framework code runs per token."""

    def __init__(self, state: ServerState, shape: type[GenerationBody]) -> None:
        self.background = None
        self._state = state
        self._shape = shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        with ExitStack() as held:
            reply, writer, saver, stream = await self._start(context, receive, held)
            context.usage = reply.usage
            try:
                await (self._stream if stream else self._answer)(context, reply, writer, saver)
            finally:
                context.stop_interruptions()
                await reply.aclose()

    async def _start(
        self, context: RequestContext, receive: Receive, held: ExitStack
    ) -> tuple[Reply, Writer, Saver | None, bool]:
        """Everything that can be refused. Only a body that is to be stored outlives this."""
        state = self._state
        async with receive_body(self._shape, state, context, receive) as received:
            body, caller = received.body, _HttpCaller(state, context, held, heavy=received.heavy)
            context.end_if_client_leaves()
            model, request, reply = await start_reply(state.models, body, caller)
        writer = body.writer(model, reply, request.routing.request_id)
        if saver := saver_for(body, writer, state, context):
            held.enter_context(state.body_bytes.keep(context, received.size))
        return reply, writer, saver, request.stream

    async def _stream(
        self, context: RequestContext, reply: Reply, writer: Writer, saver: Saver | None
    ) -> None:
        timer = self._state.keep_alive
        # A status tells of an upstream's refusal better than an event, so it is worth a wait.
        is_late = reply.opening and not await reply.opens_within(timer.interval or None)
        await context.send(
            {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
        )
        context.error_event = writer.error_event
        meter, closing, has_spoken = _Meter(self._state, context), b"", False

        def forward(chunk: Chunk) -> None:
            nonlocal closing, has_spoken
            meter.count(chunk)
            events = writer.events(chunk)
            if chunk.finish_reason and len(context.finish_reasons) == reply.choices:
                closing = events  # These go out in one write with the stream's end.
            elif events:
                buffer.put(events, not has_spoken)
                has_spoken = has_spoken or bool(chunk.text or chunk.reasoning or chunk.call_deltas)

        with StreamBuffer(self._state.flush_timer, context.connection) as buffer:
            if is_late:
                buffer.put(writer.keep_alive(), at_once=True)
            timer.watch(buffer, lambda: b"" if closing else writer.keep_alive())
            try:
                await reply.run(forward)
            finally:
                timer.forget(buffer)
            if saver:
                await saver.save()
            body = buffer.take() + closing + writer.last_events()
        await context.send({"type": "http.response.body", "body": body})

    async def _answer(
        self, context: RequestContext, reply: Reply, writer: Writer, saver: Saver | None
    ) -> None:
        choices = await reply.collect(_Meter(self._state, context).count)
        scored = sum(len(c.logprobs or ()) + len(c.prompt_logprobs or ()) for c in choices)
        heavy = scored > _HEAVY_LOGPROBS
        answer = await asyncio.to_thread(writer.whole, choices) if heavy else writer.whole(choices)
        if saver:
            await saver.save()
        body = await asyncio.to_thread(to_json, answer) if heavy else to_json(answer)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await context.send({"type": "http.response.start", "status": 200, "headers": headers})
        await context.send({"type": "http.response.body", "body": body})


class _HttpCaller(Caller):
    def __init__(
        self, state: ServerState, context: RequestContext, held: ExitStack, *, heavy: bool
    ) -> None:
        super().__init__(context.objections, heavy=heavy)
        self._state = state
        self._context = context
        self._held = held

    def bind(self, served: Served) -> None:
        self._state.bind(self._context, served)

    def amend(self, request: Request, body: GenerationBody, backend: Backend) -> Request:
        check_limits(request, self._state.settings.limits)
        return routed(request, body, self._context, backend)

    def admit(self, request: Request) -> None:
        self._held.enter_context(self._state.sequences.borrow(self._context, request.sequences))
        self._held.enter_context(
            self._state.metrics.of(self._context.model).running.track_inprogress()
        )


class _Meter:
    """Reads the clock only at a choice's first and last chunk."""

    __slots__ = ("_began", "_context", "_state", "_tokens_since")

    def __init__(self, state: ServerState, context: RequestContext) -> None:
        self._context = context
        self._state = state
        self._began: dict[int, float] = {}
        self._tokens_since: dict[int, int] = {}

    def count(self, chunk: Chunk) -> None:
        index, context = chunk.index, self._context
        if index in self._began:
            self._tokens_since[index] += len(chunk.token_ids) or 1
        else:
            self._began[index], self._tokens_since[index] = time.perf_counter(), 0
            if context.model:
                context.model.is_warm = True
            context.first_token_after = (
                context.first_token_after or self._began[index] - context.started
            )
        if chunk.finish_reason:
            context.finish_reasons.append(chunk.finish_reason)
            if tokens := self._tokens_since[index]:
                seconds = time.perf_counter() - self._began[index]
                self._state.metrics.of(context.model).inter_token.observe(seconds / tokens)


async def explain(
    body: GenerationBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    class Asker(Caller):
        def amend(self, request: Request, body: GenerationBody, backend: Backend) -> Request:
            check_limits(request, state.settings.limits)
            return routed(request, body, context, backend)

    found = await explain_request(served, body, Asker(context.objections, heavy=True))
    ignored = list(dict.fromkeys(context.objections.ignored))  # The header has only the first.
    return {"object": "explanation", "model": served.name, **vars(found), "ignored": ignored}
