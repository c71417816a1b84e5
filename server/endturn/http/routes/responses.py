"""What a request to `/v1/responses` takes from the store, and what it leaves there."""
# MERGED: The routes that read and delete stored responses.

import asyncio
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.core.objections import unsupported_error
from endturn.dialects.base import Body, Writer
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.responses.items import Item
from endturn.dialects.responses.stored import listed, pack_input, pack_output, unpack
from endturn.dialects.responses.writer import ResponsesWriter
from endturn.dialects.unknown_fields import DialectModel
from endturn.http.context import RequestContext, context_of
from endturn.http.errors import HttpError, over_limit
from endturn.http.routes.paging import ListQuery, QueryT, page_of, read_query
from endturn.http.state import ServerState
from endturn.store.database import StoreError
from endturn.store.responses import NoRoomError, Record, ResponseStore, StoredItem

NO_STORE = "this server stores nothing (--no-store)."
_RESEND = "Send the whole conversation as input."
# Packing more items than this takes long enough for other streams to notice.
_MANY_ITEMS = 64


def not_stored(stored_id: str) -> str:
    """The same for every cause, so that it reveals nothing of another key's."""
    return (
        f"'{shorten(stored_id)}' is not stored. It has expired or was deleted, or it was made "
        "with store false, with another API key or by another server."
    )


async def with_stored_items(
    body: ResponsesBody, size: int, state: ServerState, context: RequestContext
) -> tuple[ResponsesBody, int]:
    """A body of `size` bytes with all that it refers to put in, and the bytes which that adds."""
    fetched, store = 0, state.responses
    if body.previous_response_id or body.references:
        body, fetched = await _fetch(body, size, state, context.owner)
    if body.store and not (store and size + fetched <= store.max_bytes):
        if store:
            context.objections.reject_if_strict("store", "the input is over --max-store-bytes.")
        elif "store" in body.model_fields_set:
            context.objections.reject_if_strict("store", NO_STORE)
        body = body.model_copy(update={"store": False})
    return body, fetched


@dataclass(frozen=True, slots=True)
class Saver:
    store: ResponseStore
    context: RequestContext
    items: list[Item]
    writer: ResponsesWriter

    async def save(self) -> None:
        """Before the reply ends, since the caller's next request may come to any process."""
        response = self.writer.finished()

        def pack() -> Record:
            output = pack_output(response["output"])
            return Record(response["id"], to_json(response), pack_input(self.items), output)

        record = await asyncio.to_thread(pack) if len(self.items) > _MANY_ITEMS else pack()
        try:
            await self.store.add(self.context.owner, record)
        except (StoreError, NoRoomError):  # That should not cost the caller the answer too.
            response["store"] = False
            self.context.objections.ignore("store")


def saver_for(
    body: Body, writer: Writer, state: ServerState, context: RequestContext
) -> Saver | None:
    if not (state.responses and isinstance(body, ResponsesBody) and body.store):
        return None
    assert isinstance(writer, ResponsesWriter)
    return Saver(state.responses, context, body.all_items, writer)


async def _fetch(
    body: ResponsesBody, size: int, state: ServerState, owner: bytes
) -> tuple[ResponsesBody, int]:
    store, limits = state.responses, state.settings.limits
    previous, references = body.previous_response_id, body.references
    param = "previous_response_id" if previous else f"input[{min(references)}]"
    if store is None:
        raise unsupported_error(param, f"{NO_STORE} {_RESEND}")

    earlier = await store.conversation(owner, previous, with_output=True) if previous else []
    if earlier is None:
        reason = f"{not_stored(previous)} {_RESEND}"
        raise RequestError(param, reason, code="previous_response_not_found")
    if (count := len(earlier) + len(body.own_items)) > limits.max_messages:
        what = f"the conversation has {count} items"
        raise over_limit(param, what, "--max-messages", limits.max_messages)

    ids, referred = list(references.values()), {}
    found = await store.items(owner, ids, limits.max_body_bytes) if ids else []
    for (place, item_id), json in zip(references.items(), found, strict=False):
        if json is None:
            reason = f"{not_stored(item_id)} Send the item itself."
            raise NotFoundError(f"input[{place}]", reason, code="item_not_found")
        referred[place] = json

    fetched = sum(len(item.json) for item in earlier) + sum(map(len, referred.values()))
    if size + fetched > limits.max_body_bytes:
        what = "with its stored items, the body has too many bytes"
        raise over_limit(param, what, "--max-body-bytes", limits.max_body_bytes, 413)

    def put_in() -> ResponsesBody:
        items = {place: unpack(json) for place, json in referred.items()}
        return body.with_stored([unpack(item.json) for item in earlier], items)

    return await asyncio.to_thread(put_in), fetched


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
            # Codex falls back on HTTP at once at this status, and retries at any other.
            raise HttpError(426, "websocket_not_served", "There are no WebSockets here. Use POST.")
        raise HttpError(405, "method_not_allowed", "/v1/responses takes POST, not GET.")

    @router.get("/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        if _query(RetrieveQuery, request).stream:
            raise unsupported_error("stream", "a stored response comes whole.")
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
    if any(map(request.query_params.get, _INCLUDE)):  # All that was kept is there without it.
        context_of(request.scope).objections.ignore("include")
    return read_query(shape, request, without=_INCLUDE)


def _not_found(response_id: str) -> NotFoundError:
    return NotFoundError("response_id", not_stored(response_id), code="response_not_found")


def _page(stored: list[StoredItem], query: ListQuery) -> bytes:
    items = [listed(item) for item in (stored if query.order == "asc" else reversed(stored))]
    if query.after:
        # Of items to which the caller gave one id, the last, or paging would never end.
        places = {item["id"]: i for i, item in enumerate(items)}
        if query.after not in places:
            raise RequestError("after", f"the input has no item '{shorten(query.after)}'.")
        items = items[places[query.after] + 1 :]
    return to_json(page_of(items, query.limit))
