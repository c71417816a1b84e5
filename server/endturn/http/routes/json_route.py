"""A route that answers with one JSON object and generates nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.backends.models import Served
from endturn.dialects.base import Body
from endturn.http.body import receive_body
from endturn.http.context import RequestContext, context_of
from endturn.http.state import ServerState

BodyT = TypeVar("BodyT", bound=Body)
Handler = Callable[[BodyT, Served, ServerState, RequestContext], Awaitable[dict[str, Any]]]


class JsonRoute(Response, Generic[BodyT]):
    def __init__(self, state: ServerState, shape: type[BodyT], handler: Handler[BodyT]) -> None:
        self.background = None
        self._state = state
        self._shape = shape
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, context = self._state, context_of(scope)
        async with receive_body(self._shape, state, context, receive) as received:
            served = state.models.resolve(received.body.model, received.body.TASK)
            state.bind(context, served)
            context.end_if_client_leaves()
            with state.sequences.borrow(context, 1):
                answer = await self._handler(received.body, served, state, context)
        served.model.is_warm |= context.usage is not None
        content = await asyncio.to_thread(to_json, answer)
        await Response(content, media_type="application/json")(scope, receive, send)
