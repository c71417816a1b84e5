"""The routes that read, cancel and delete stored responses."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field
from pydantic_core import to_json

from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.core.objections import unsupported_error
from endturn.dialects.responses.stored import as_read, listed
from endturn.dialects.unknown_fields import DialectModel
from endturn.http.background import ResumedStream
from endturn.http.context import context_of
from endturn.http.errors import HttpError
from endturn.http.routes.paging import ListQuery, page_of, read_items_query
from endturn.http.state import ServerState
from endturn.http.stored_items import NO_STORE, not_stored
from endturn.store.responses import ResponseStore, StoredItem, StoredResponse


class RetrieveQuery(DialectModel):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1)
    include_obfuscation: bool = False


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
        """Reads a response. With `stream` and `starting_after` it resumes a background stream."""
        query, context = read_items_query(RetrieveQuery, request), context_of(request.scope)
        if not (stored := await store().response(context.owner, response_id)):
            raise _not_found(response_id)
        if query.include_obfuscation:
            context.objections.ignore("include_obfuscation")
        if not query.stream:
            if query.starting_after >= 0:
                raise RequestError("starting_after", "it needs stream=true.")
            return await _whole(stored)
        if not stored.has_events:
            reason = "only a response made with background and stream can be streamed again."
            raise unsupported_error("stream", reason)
        return ResumedStream(store(), response_id, query.starting_after, state.keep_alive.interval)

    @router.post("/{response_id}/cancel")
    async def cancel_response(response_id: str, request: Request) -> Response:
        """Cancels a background response. One that has ended is returned as it is."""
        if not (stored := await store().cancel(context_of(request.scope).owner, response_id)):
            raise _not_found(response_id)
        if not (await asyncio.to_thread(as_read, stored.json, None))["background"]:
            raise RequestError("response_id", "only a background response can be cancelled.")
        return await _whole(stored)

    @router.delete("/{response_id}")
    async def delete_response(response_id: str, request: Request) -> dict[str, Any]:
        if not await store().delete(context_of(request.scope).owner, response_id):
            raise _not_found(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @router.get("/{response_id}/input_items")
    async def list_input_items(response_id: str, request: Request) -> Response:
        """The whole conversation before the response. It takes `after`, `limit` and `order`."""
        query, owner = read_items_query(ListQuery, request), context_of(request.scope).owner
        items = await store().conversation(owner, response_id, with_output=False)
        if items is None:
            raise _not_found(response_id)
        return Response(await asyncio.to_thread(_page, items, query), media_type="application/json")

    return router


async def _whole(stored: StoredResponse) -> Response:
    json = await asyncio.to_thread(lambda: to_json(as_read(stored.json, stored.status)))
    return Response(json, media_type="application/json")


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
