"""Load the stored items that a Responses request refers to, and store its response."""

import asyncio
from collections.abc import Awaitable, Callable

from pydantic_core import to_json

from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.core.objections import unsupported_error
from endturn.dialects.base import Body, Writer
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.responses.stored import pack_input, pack_output, unpack
from endturn.dialects.responses.writer import ResponsesWriter
from endturn.http.body import BodyReader
from endturn.http.context import RequestContext
from endturn.http.errors import over_limit
from endturn.http.state import ServerState
from endturn.store.database import StoreError
from endturn.store.responses import NoRoomError, Record

Saver = Callable[[], Awaitable[None]]
"""Stores a response. Call it before the reply ends: the next request may reach another process."""

NO_STORE = "this server stores nothing (--no-store)."
_RESEND = "Send the whole conversation as input."
# Packing more items than this takes long enough for other streams to notice.
_MANY_ITEMS = 64


def not_stored(stored_id: str) -> str:
    """Return one message for every cause, so that it reveals nothing of another key's data."""
    return (
        f"'{shorten(stored_id)}' is not stored. It has expired or was deleted, or it was made "
        "with store false, with another API key or by another server."
    )


async def with_stored_items(
    body: ResponsesBody, reader: BodyReader, state: ServerState, context: RequestContext
) -> ResponsesBody:
    """Return the body with its stored items filled in, and `store` off if it cannot be stored."""
    store = state.responses
    if body.previous_response_id or body.references:
        body = await _fetch(body, reader, state, context.owner)
    if body.store and not (store and reader.size <= store.max_bytes):
        if store:
            context.objections.reject_if_strict("store", "the input is over --max-store-bytes.")
        elif "store" in body.model_fields_set:
            context.objections.reject_if_strict("store", NO_STORE)
        body = body.model_copy(update={"store": False})
    return body


def saver_for(
    body: Body, writer: Writer, state: ServerState, context: RequestContext
) -> Saver | None:
    """Return a `Saver` if the body's response is to be stored."""
    if not ((store := state.responses) and isinstance(body, ResponsesBody) and body.store):
        return None
    assert isinstance(writer, ResponsesWriter)
    items = body.all_items

    async def save() -> None:
        response = writer.finished()

        def pack() -> Record:
            output = pack_output(response["output"])
            return Record(response["id"], to_json(response), pack_input(items), output)

        record = await asyncio.to_thread(pack) if len(items) > _MANY_ITEMS else pack()
        try:
            await store.add(context.owner, record)
        except (StoreError, NoRoomError):  # The caller still gets the answer.
            response["store"] = False
            context.objections.ignore("store")

    return save


async def _fetch(
    body: ResponsesBody, reader: BodyReader, state: ServerState, owner: bytes
) -> ResponsesBody:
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
    if reader.size + fetched > limits.max_body_bytes:
        what = "with its stored items, the body has too many bytes"
        raise over_limit(param, what, "--max-body-bytes", limits.max_body_bytes, 413)
    reader.count(fetched)

    def fill_in() -> ResponsesBody:
        items = {place: unpack(json) for place, json in referred.items()}
        return body.with_stored([unpack(item.json) for item in earlier], items)

    return await asyncio.to_thread(fill_in)
