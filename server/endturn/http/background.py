"""Run a response that outlives its connection, and stream one again from the store.

The request's own task goes on after the reply is sent. So the response holds its places in the
limits, a drain waits for it, and it is logged when it ends, like any other request. Every other
process sees it only through the store.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.core.chunk import Chunk, join_chunks
from endturn.core.concurrency import cancel_all
from endturn.core.errors import NotFoundError, RequestError
from endturn.core.reply import Reply, Sink
from endturn.dialects.base import named_event
from endturn.dialects.responses.stored import as_read
from endturn.dialects.responses.writer import error_fields, last_event
from endturn.http.context import RequestContext, context_of
from endturn.http.errors import over_limit
from endturn.http.saver import Saver
from endturn.http.transport.stream_buffer import STREAM_HEADERS
from endturn.store.database import StoreError, StoreUnavailableError
from endturn.store.responses import RUNNING, Events, NoRoomError, ResponseStore

# This bounds the delay of a cancellation, and of the events of a resumed stream.
_TICK_SECONDS = 0.5
# The store has the only copy of an answer, so a save is tried again for this long.
_FAULT_SECONDS = 2
_OUTAGE_SECONDS = 300


class BackgroundRun:
    """Runs one reply, holds its lease in the store, and stores it however it ends."""

    def __init__(self, reply: Reply, saver: Saver, context: RequestContext, stream: bool) -> None:
        self._reply, self._saver, self._context = reply, saver, context
        self._store, self._writer = saver.store, saver.writer
        self._stream = stream
        self._stored_bytes = 0
        """How many bytes of the stream the store is known to have."""

    async def begin(self) -> bytes:
        """Store the response as queued, and return it. After this, the client is free to leave."""
        record = await self._saver.record()
        try:
            await self._store.begin(self._context.owner, record, has_events=self._stream)
        except NoRoomError:
            what = "its result must be stored, and this API key's part of the store is full"
            limit = self._store.max_bytes
            raise over_limit("background", what, "--max-store-bytes", limit) from None
        if self._stream:
            self._writer.log = bytearray()
        return record.json

    async def run(self, sink: Sink) -> None:
        """Like `Reply.run`, but return early if the response is cancelled or deleted."""
        pieces: list[Chunk] = []

        def keep(chunk: Chunk) -> None:
            pieces.append(chunk)
            sink(chunk)

        generating = asyncio.create_task(self._reply.run(sink if self._stream else keep))
        tasks = [generating, asyncio.create_task(self._hold_lease())]
        failure: BaseException | None = None
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except BaseException as error:
            failure = error
            raise
        finally:
            self._context.stop_interruptions()
            await cancel_all(tasks)
            await self._reply.aclose()
            if pieces:
                await asyncio.to_thread(self._writer.whole, [join_chunks(pieces)])
            if self._writer.response["status"] in RUNNING:
                self._writer.abort("failed" if failure else "cancelled", self._reason(failure))
            await self._save()

    async def _hold_lease(self) -> None:
        """Renew the lease and store the new events, until the response is no longer wanted."""
        response_id = self._writer.response["id"]
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            events = self._new_events()
            with suppress(StoreError):  # The store has logged it, and the next try may work.
                if not await self._store.renew(self._context.owner, response_id, events):
                    return
                self._stored_bytes += len(events.data)
                del (self._writer.log or bytearray())[: len(events.data)]

    async def _save(self) -> None:
        saver, response = self._saver, self._writer.finished()
        has_answer = response["status"] in ("completed", "incomplete")
        record, turn = await saver.record(), await saver.turn() if has_answer else None
        started = monotonic()
        while True:
            try:
                events = self._new_events()
                if status := await self._store.finish(self._context.owner, record, events, turn):
                    response |= as_read(record.json, status)
                return
            except StoreError as error:
                is_outage = isinstance(error, StoreUnavailableError)
                if monotonic() - started > (_OUTAGE_SECONDS if is_outage else _FAULT_SECONDS):
                    break
            await asyncio.sleep(_TICK_SECONDS)
        saver.report_not_stored()

    def _new_events(self) -> Events:
        return Events(self._stored_bytes, bytes(self._writer.log or b""))

    def _reason(self, failure: BaseException | None) -> str:
        error = failure if isinstance(failure, RequestError) else self._context.error
        return str(error or f"The server failed. Its log has request {self._context.id}.")


class ResumedStream(Response):
    """Sends a background response's events from the store, and follows them until it ends."""

    def __init__(
        self, store: ResponseStore, response_id: str, starting_after: int, keep_alive: float
    ) -> None:
        self.background = None
        self._store = store
        self._response_id = response_id
        self._starting_after = starting_after
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        context.end_if_client_leaves()
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        # An event's sequence number is its place in the stream.
        offset, number, first, sent_at = 0, 0, self._starting_after + 1, monotonic()
        context.error_event = lambda error: _error_event(error, max(number, first))
        while True:
            # The status is read first, so that a response that has ended has no later events.
            is_running = await self._store.is_running(context.owner, self._response_id)
            data = await self._store.events(context.owner, self._response_id, offset)
            if not (data or is_running):
                break
            events = data.split(b"\n\n")[:-1]
            body = b"".join(event + b"\n\n" for event in events[max(first - number, 0) :])
            offset, number = offset + len(data), number + len(events)
            if body or 0 < self._keep_alive < monotonic() - sent_at + _TICK_SECONDS:
                sent_at = monotonic()
                message = {"body": body or b": keep-alive\n\n", "more_body": True}
                await send({"type": "http.response.body", **message})
            if not data:
                await asyncio.sleep(_TICK_SECONDS)
        if not (stored := await self._store.response(context.owner, self._response_id)):
            raise NotFoundError("response_id", "it has been deleted.", code="response_not_found")
        response = await asyncio.to_thread(as_read, stored.json, stored.status)
        # A process that died may have sent events that it never stored.
        has_seen_end = number < first and response["status"] != "failed"
        ending = b"" if has_seen_end else last_event(response, max(number, first))
        await send({"type": "http.response.body", "body": ending})


def _error_event(error: RequestError, number: int) -> bytes:
    return named_event({**error_fields(error), "sequence_number": number})
