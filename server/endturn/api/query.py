"""A route that answers with one JSON object and generates nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.api.dialect import Body
from endturn.api.intake import receive_body
from endturn.api.service import Service
from endturn.api.visit import Visit, visit_of

BodyT = TypeVar("BodyT", bound=Body)
Handler = Callable[[BodyT, Service, Visit], Awaitable[dict[str, Any]]]


class Query(Response, Generic[BodyT]):
    def __init__(self, service: Service, shape: type[BodyT], handler: Handler[BodyT]) -> None:
        self.background = None
        self._service = service
        self._shape = shape
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, visit = self._service, visit_of(scope)
        async with receive_body(self._shape, service, visit, receive) as received:
            service.find_model(received.body.model)
            visit.end_if_client_leaves()
            with service.sequences.borrow(1):
                answer = await self._handler(received.body, service, visit)
        content = await asyncio.to_thread(to_json, answer)
        await Response(content, media_type="application/json")(scope, receive, send)
