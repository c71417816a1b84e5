"""A route that answers with one JSON object and generates nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.backends.models import Served
from endturn.dialects.base import Body
from endturn.dialects.responses.body import ResponsesBody
from endturn.http.body import BodyReader
from endturn.http.context import RequestContext, context_of
from endturn.http.state import ServerState
from endturn.http.stored_items import with_stored_items
from endturn.http.waiting import loaded

Handler = Callable[[Any, Served, ServerState, RequestContext], Awaitable[dict[str, Any] | Response]]
"""Computes a route's answer from its body."""


class JsonRoute(Response):
    """Reads the body, resolves its model, and sends what the handler returns."""

    def __init__(self, state: ServerState, shape: type[Body], handler: Handler) -> None:
        self.background = None
        self._state = state
        self._shape = shape
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, context = self._state, context_of(scope)
        with BodyReader(state, context) as reader:
            body = await reader.read(self._shape, receive)
            if isinstance(body, ResponsesBody):
                body = await with_stored_items(body, reader, state, context)
            served = state.resolve(body, context)
            context.end_if_client_leaves()
            with state.sequences.borrow(context, 1):
                async with loaded(state, context):
                    answer = await self._handler(body, served, state, context)
        served.model.is_warm |= context.usage is not None
        if not isinstance(answer, Response):
            content = await asyncio.to_thread(to_json, answer)
            answer = Response(content, media_type="application/json")
        await answer(scope, receive, send)
