"""The routes that generate text: one request over HTTP, from its first byte to the reply's last."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn import serving
from endturn.backends.models import Served
from endturn.backends.pool import Turn
from endturn.core.chunk import Chunk
from endturn.core.errors import RequestError, shorten
from endturn.core.reply import Reply
from endturn.core.request import Request, Routing
from endturn.dialects.base import GenerationBody, MakeWriter, Writer
from endturn.dialects.responses.body import ResponsesBody
from endturn.http.admission import admitted
from endturn.http.background import BackgroundRun
from endturn.http.body import BodyReader, check_limits
from endturn.http.content_log import log_answers, log_prompts
from endturn.http.context import RequestContext, context_of
from endturn.http.saver import Saver, saver_for
from endturn.http.state import ServerState
from endturn.http.stored_items import with_stored_items
from endturn.http.transport.stream_buffer import STREAM_HEADERS, StreamBuffer
from endturn.http.waiting import LateReply, holding

# Writing out the logprobs of this many tokens takes long enough for other streams to notice.
_HEAVY_LOGPROBS = 256
_PRIORITY, _RANK, _SESSION = "X-Vllm-Priority", "X-Data-Parallel-Rank", "X-Session-Id"
_MAX_HEADER_LENGTH = 1024
# Codex, Claude Code and opencode name a conversation with these. A subagent has its parent's
# session, and a thread or agent id of its own.
_AGENT_IDS = (
    *(b"session-id", b"thread-id"),
    *(b"x-claude-code-session-id", b"x-claude-code-agent-id"),
    b"x-session-affinity",
)


class GenerationRoute(Response):
    """Serves one dialect. It writes to the connection, so no framework code runs per token."""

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
                if saver and saver.in_background:
                    await self._run_in_background(context, reply, saver, stream)
                else:
                    await (self._stream if stream else self._answer)(context, reply, writer, saver)
            finally:
                context.stop_interruptions()
                await reply.aclose()

    async def _start(
        self, context: RequestContext, receive: Receive, held: ExitStack
    ) -> tuple[Reply, Writer, Saver | None, bool]:
        """Take a request from its bytes to a running reply. Every refusal comes from here.

        What the request occupies goes into `held`, which is released when the reply ends.
        """
        state, objections = self._state, context.objections
        reader = held.enter_context(BodyReader(state, context))
        routing = _routing_of(self._shape, context)
        try:
            body = await reader.read(self._shape, receive, keep=serving.TRANSFER_FIELDS)
            if isinstance(body, ResponsesBody):
                body = await with_stored_items(body, reader, state, context, adds_turn=True)
            context.end_if_client_leaves()
            served = state.resolve(body, context)
            translate = partial(_translate, served, body, routing, state, context)
            heavy = reader.heavy
            request, make_writer = await asyncio.to_thread(translate) if heavy else translate()
            routing = request.routing
            log_prompts(state.settings, context, request.prompts, request.params)
            admission = held.enter_context(admitted(context, request.sequences))
            held.enter_context(state.sequences.borrow(context, request.sequences))
            held.enter_context(state.metrics.series[served.model].running.track_inprogress())
            if turn := held.enter_context(holding(state, context)):
                reply = await self._start_in_turn(turn, served, body, request, context, heavy)
            else:
                request = _with_priority(request, served, context)
                reply = await serving.start(served, body, request, objections, heavy=heavy)
        except BaseException:
            await serving.release_transfer(state.models_for(context), reader.raw_fields, routing)
            raise
        if admission:
            admission.watch(reply)
        writer = make_writer(served.name, reply, routing.request_id)
        log_answers(state.settings, context, reply, is_stream=request.stream)
        if context.span:
            context.span.describe(request, reply.params, writer.id, served.name)
        if not (saver := saver_for(body, writer, state, context)):
            reader.release()  # Only a body that is to be stored stays in memory.
        return reply, writer, saver, request.stream

    async def _start_in_turn(
        self,
        turn: Turn,
        served: Served,
        body: GenerationBody,
        request: Request,
        context: RequestContext,
        heavy: bool,
    ) -> Reply:
        """Start once the model is loaded, or return sooner with a reply that will start then."""
        state, objections = self._state, context.objections

        async def start() -> Reply:
            await turn
            named, ranked = len(objections.ignored), _with_priority(request, served, context)
            reply = await serving.start(served, body, ranked, objections, heavy=heavy)
            if request.stream and context.status and len(objections.ignored) > named:
                with StreamBuffer(state.flush_timer, context.connection) as buffer:
                    # The headers have left, so a comment takes the place of this one.
                    buffer.put(b": x-endturn-ignored: %b\n\n" % context.ignored_header, True)
            return reply

        interval = state.keep_alive.interval
        may_be_late = interval and (request.stream or getattr(body, "background", False))
        if not may_be_late or (await asyncio.wait([turn], timeout=interval))[0]:
            return await start()
        defaults = served.backend.defaults
        return LateReply(request, defaults, start, has_edits=body.context_edits is not None)

    async def _run_in_background(
        self, context: RequestContext, reply: Reply, saver: Saver, stream: bool
    ) -> None:
        # A status reports an upstream's refusal better than a failed response.
        await reply.opens_within(self._state.keep_alive.interval or None)
        context.connection.when_lost(lambda: None)  # The client's leaving no longer ends it.
        background = BackgroundRun(reply, saver, context, stream)
        queued = await background.begin()
        if stream:
            await self._stream(context, reply, saver.writer, None, background)
        else:
            await _send_json(context, queued)
            await background.run(_Meter(self._state, context).count)

    async def _stream(
        self,
        context: RequestContext,
        reply: Reply,
        writer: Writer,
        saver: Saver | None,
        background: BackgroundRun | None = None,
    ) -> None:
        timer = self._state.keep_alive
        # A status reports an upstream's refusal better than an event, so the stream waits for it.
        # A background stream has waited already, and begins at once to give the client its id.
        is_late = background or isinstance(reply, LateReply)
        if reply.opening and not is_late:
            is_late = not await reply.opens_within(timer.interval or None)
        await context.send(
            {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
        )
        context.error_event = writer.error_event
        meter, closing, has_content = _Meter(self._state, context), b"", False

        def forward(chunk: Chunk) -> None:
            nonlocal closing, has_content
            meter.count(chunk)
            events = writer.events(chunk)
            if chunk.finish_reason and len(context.finish_reasons) == reply.choices:
                closing = events  # The last events share a write with the stream's end.
            elif events:
                buffer.put(events, not has_content)
                has_content = has_content or bool(
                    chunk.text or chunk.reasoning or chunk.call_deltas
                )

        with StreamBuffer(self._state.flush_timer, context.connection) as buffer:
            if is_late:
                buffer.put(writer.keep_alive(), at_once=True)
            timer.watch(buffer, lambda: b"" if closing else writer.keep_alive())
            try:
                await (background or reply).run(forward)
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
        await _send_json(context, body)


async def _send_json(context: RequestContext, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    context.connection.hold_head()
    await context.send({"type": "http.response.start", "status": 200, "headers": headers})
    await context.send({"type": "http.response.body", "body": body})


async def explain(
    body: GenerationBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    """Answer an `/explain` route: say what the body would do on its own route."""
    routing = _routing_of(type(body), context)
    request, _ = await asyncio.to_thread(_translate, served, body, routing, state, context)
    request = _with_priority(request, served, context)
    found = await serving.explain(served, body, request, context.objections)
    ignored = list(dict.fromkeys(context.objections.ignored))  # The header's list is truncated.
    return {"object": "explanation", "model": served.name, **vars(found), "ignored": ignored}


def _translate(
    served: Served,
    body: GenerationBody,
    routing: Routing,
    state: ServerState,
    context: RequestContext,
) -> tuple[Request, MakeWriter]:
    """Translate the body, check the request against the limits, and apply the routers' headers."""
    backend, objections = served.backend, context.objections
    request, make_writer = serving.translate(served, body, routing, objections)
    check_limits(request, state.settings.limits)
    if rank := _header(context, b"x-data-parallel-rank"):
        if routing.data_parallel_rank is None:
            raise _not_a_number(_RANK, rank)
        if not backend.takes_routing:
            objections.ignore(_RANK)
    session = routing.session_id
    if session and not (backend.takes_routing and session == request.routing.session_id):
        objections.ignore(_SESSION)
    return request, make_writer


def _with_priority(request: Request, served: Served, context: RequestContext) -> Request:
    """Apply the header of a priority. Only a loaded model knows whether it can."""
    if not (priority := _header(context, b"x-vllm-priority")):
        return request
    if "priority" not in served.backend.supported:
        context.objections.ignore(_PRIORITY)
        return request
    if (number := _int32(priority)) is None:
        raise _not_a_number(_PRIORITY, priority)
    # As in vLLM, the header outranks the body, since a proxy adds it.
    return replace(request, params=request.params.model_copy(update={"priority": number}))


def _routing_of(shape: type[GenerationBody], context: RequestContext) -> Routing:
    """Read the headers of routers and agents. This never refuses: a refusal needs the result."""
    request_id = _header(context, b"x-request-id")
    return Routing(
        request_id and shape.ID_PREFIX + request_id,
        _header(context, b"x-session-id") or None,
        _int32(_header(context, b"x-data-parallel-rank")),
        context.trace.headers if context.trace else None,
        context.cache_scope,
        " ".join(_header(context, name) for name in _AGENT_IDS if name in context.headers),
    )


def _header(context: RequestContext, name: bytes) -> str:
    return context.headers.get(name, b"")[:_MAX_HEADER_LENGTH].decode("latin-1")


def _int32(text: str) -> int | None:
    digits = text.removeprefix("-")
    fits = digits.isascii() and digits.isdecimal() and -(2**31) <= int(text) < 2**31
    return int(text) if fits else None


def _not_a_number(header: str, text: str) -> RequestError:
    return RequestError(header, f"must be a whole number of 32 bits, not '{shorten(text)}'.")


class _Meter:
    """Records a reply's timings. It reads the clock only at a choice's first and last chunk."""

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
            context.corrected_calls += chunk.corrected_calls
            context.invalid_calls += chunk.invalid_calls
            now = time.perf_counter()
            context.last_token_after = now - context.started
            if tokens := self._tokens_since[index]:
                seconds = now - self._began[index]
                self._state.metrics.series[context.model].inter_token.observe(seconds / tokens)
