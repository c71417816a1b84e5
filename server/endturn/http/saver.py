"""Store a response, and add its items to its conversation."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pydantic_core import to_json
from sqlalchemy import Connection

from endturn.dialects.base import Body, Writer
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.responses.conversations import new_items
from endturn.dialects.responses.stored import as_input, pack_input, pack_output
from endturn.dialects.responses.writer import ResponsesWriter
from endturn.http.context import RequestContext
from endturn.http.state import ServerState
from endturn.store.database import StoreError
from endturn.store.responses import NoRoomError, Record

T = TypeVar("T")

# Packing more items than this takes long enough for other streams to notice.
_MANY_ITEMS = 64


class Saver:
    """Stores one response. Use it before the reply ends: the next request may reach any process."""

    def __init__(
        self,
        body: ResponsesBody,
        writer: ResponsesWriter,
        state: ServerState,
        context: RequestContext,
    ) -> None:
        assert state.responses
        self.store = state.responses
        self.writer = writer
        self.in_background = body.background
        self._conversations = state.conversations
        self._body = body
        self._items = body.all_items
        self._context = context

    async def save(self) -> None:
        """Store the finished response. If that fails, it says so, and the caller still gets it."""
        response, context = self.writer.finished(), self._context
        if add_turn := await self.turn():
            try:
                await self.store.database.write(add_turn)
            except StoreError:
                response["conversation"] = None
                context.objections.ignore("conversation")
        if self._body.store:
            try:
                await self.store.add(context.owner, await self.record())
            except (StoreError, NoRoomError):
                self.report_not_stored()

    def report_not_stored(self) -> None:
        self.writer.response["store"] = False
        self._context.objections.ignore("store")

    async def record(self) -> Record:
        """Return the response as it is now, in the form that the store takes."""
        response = self.writer.response

        def pack() -> Record:
            output = pack_output(response["output"])
            return Record(response["id"], to_json(response), pack_input(self._items), output)

        return await self._packed(pack)

    async def turn(self) -> Callable[[Connection], object] | None:
        """Return the job that adds the input and output to the conversation, if there is one."""
        if not (self._conversations and (conversation_id := self._body.conversation_id)):
            return None
        output = self.writer.response["output"]
        items = await self._packed(lambda: new_items([*self._body.own_items, *as_input(output)]))
        append = self._conversations.append
        return partial(
            append, owner=self._context.owner, conversation_id=conversation_id, items=items
        )

    async def _packed(self, pack: Callable[[], T]) -> T:
        return await asyncio.to_thread(pack) if len(self._items) > _MANY_ITEMS else pack()


def saver_for(
    body: Body, writer: Writer, state: ServerState, context: RequestContext
) -> Saver | None:
    """Return a `Saver` if anything of the body's response is to be stored."""
    if not (isinstance(body, ResponsesBody) and (body.store or body.conversation_id)):
        return None
    assert isinstance(writer, ResponsesWriter)
    if body.store:
        # A router reads no replies, so it learns from this header which replica made the response.
        headers = [(b"x-endturn-response-id", writer.response["id"].encode())]
        context.late_headers.append(lambda: headers if context.status == 200 else [])
    return Saver(body, writer, state, context)
