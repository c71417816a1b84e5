"""The routes that read and delete stored responses."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.core.objections import unsupported_error
from endturn.dialects.responses.stored import listed
from endturn.dialects.unknown_fields import DialectModel
from endturn.http.context import context_of
from endturn.http.conversations import NO_STORE, not_stored
from endturn.http.errors import HttpError
from endturn.http.routes.paging import ListQuery, QueryT, page_of, read_query
from endturn.http.state import ServerState
from endturn.store.responses import ResponseStore, StoredItem

_INCLUDE = ("include", "include[]")


class RetrieveQuery(DialectModel):
    stream: bool = False


def response_routes(state: ServerState) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    def store() -> ResponseStore:
        if state.responses is None:
            raise NotFoundError("response_id", NO_STORE, code="response_not_found")
        return state.responses

    @router.get("", include_in_schema=False)
    async def refuse_websocket(request: Request) -> None:
        if request.headers.get("upgrade", "").lower() == "websocket":
            # At this status Codex switches to HTTP at once. At any other it retries first.
            raise HttpError(426, "websocket_not_served", "There are no WebSockets here. Use POST.")
        raise HttpError(405, "method_not_allowed", "/v1/responses takes POST, not GET.")

    @router.get("/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        if _query(RetrieveQuery, request).stream:
            raise unsupported_error("stream", "a stored response cannot be streamed. Remove it.")
        json = await store().response(context_of(request.scope).owner, response_id)
        if json is None:
            raise _not_found(response_id)
        return Response(json, media_type="application/json")

    @router.delete("/{response_id}")
    async def delete_response(response_id: str, request: Request) -> dict[str, Any]:
        if not await store().delete(context_of(request.scope).owner, response_id):
            raise _not_found(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @router.get("/{response_id}/input_items")
    async def list_input_items(response_id: str, request: Request) -> Response:
        """The whole conversation before the response. It takes `after`, `limit` and `order`."""
        query, owner = _query(ListQuery, request), context_of(request.scope).owner
        items = await store().conversation(owner, response_id, with_output=False)
        if items is None:
            raise _not_found(response_id)
        return Response(await asyncio.to_thread(_page, items, query), media_type="application/json")

    return router


def _query(shape: type[QueryT], request: Request) -> QueryT:
    # The reply has everything that was stored anyway.
    if any(map(request.query_params.get, _INCLUDE)):
        context_of(request.scope).objections.ignore("include")
    return read_query(shape, request, without=_INCLUDE)


def _not_found(response_id: str) -> NotFoundError:
    return NotFoundError("response_id", not_stored(response_id), code="response_not_found")


def _page(stored: list[StoredItem], query: ListQuery) -> bytes:
    items = [listed(item) for item in (stored if query.order == "asc" else reversed(stored))]
    if query.after:
        # If the caller gave several items one id, use the last, or paging would never end.
        places = {item["id"]: i for i, item in enumerate(items)}
        if query.after not in places:
            raise RequestError("after", f"the input has no item '{shorten(query.after)}'.")
        items = items[places[query.after] + 1 :]
    return to_json(page_of(items, query.limit))
