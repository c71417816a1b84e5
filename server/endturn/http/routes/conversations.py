"""`/v1/conversations`."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json, to_json

from endturn.core.errors import NotFoundError
from endturn.dialects.responses.conversations import (
    ConversationBody,
    ItemsBody,
    MetadataBody,
    check_items,
    listed_item,
    new_items,
)
from endturn.dialects.responses.stored import Json, new_id
from endturn.dialects.unknown_fields import DialectModel
from endturn.http.body import BodyReader
from endturn.http.context import context_of
from endturn.http.routes.paging import ListQuery, page_of, read_items_query
from endturn.http.state import ServerState
from endturn.http.stored_items import NO_STORE, ItemLoader
from endturn.store.conversations import ConversationStore, NewItem, Page


def conversation_routes(state: ServerState) -> APIRouter:
    router = APIRouter(prefix="/v1/conversations")

    def store() -> ConversationStore:
        if state.conversations is None:
            raise NotFoundError(None, NO_STORE.capitalize(), code="route_not_found")
        return state.conversations

    @router.post("")
    async def create_conversation(request: Request) -> Json:
        """Makes a conversation. The JSON body is optional, and takes `items` and `metadata`."""
        conversations, context = store(), context_of(request.scope)
        size = context.headers.get(b"content-length", b"0")
        with BodyReader(state, context) as reader:
            body = ConversationBody()
            if int(size) or b"transfer-encoding" in context.headers:
                body = await reader.read(ConversationBody, request.receive)
            items = await _new_items(body, reader, state, request)
            conversation: Json = {"id": new_id("conversation"), "object": "conversation"}
            conversation |= {"created_at": int(time.time()), "metadata": body.metadata}
            json = to_json(conversation)
            await conversations.create(context.owner, conversation["id"], json, items)
        return conversation

    @router.get("/{conversation_id}")
    async def retrieve_conversation(conversation_id: str, request: Request) -> Any:
        return from_json(await store().get(_owner(request), conversation_id))

    @router.post("/{conversation_id}")
    async def update_conversation(conversation_id: str, request: Request) -> Any:
        """Replaces the conversation's metadata with the JSON body's `metadata`."""
        with BodyReader(state, context_of(request.scope)) as reader:
            body = await reader.read(MetadataBody, request.receive)
        conversation = from_json(await store().get(_owner(request), conversation_id))
        conversation["metadata"] = body.metadata
        await store().replace(_owner(request), conversation_id, to_json(conversation))
        return conversation

    @router.delete("/{conversation_id}")
    async def delete_conversation(conversation_id: str, request: Request) -> Json:
        """Deletes the conversation with its items."""
        await store().delete(_owner(request), conversation_id)
        return {"id": conversation_id, "object": "conversation.deleted", "deleted": True}

    @router.post("/{conversation_id}/items")
    async def create_items(conversation_id: str, request: Request) -> Response:
        """Adds the JSON body's `items`, all or none."""
        read_items_query(DialectModel, request)
        with BodyReader(state, context_of(request.scope)) as reader:
            body = await reader.read(ItemsBody, request.receive)
            items = await _new_items(body, reader, state, request)
            added = await store().add_items(_owner(request), conversation_id, items)
            return await _reply(lambda: _listed(Page(added, has_more=False)))

    @router.get("/{conversation_id}/items")
    async def list_items(conversation_id: str, request: Request) -> Response:
        """Lists the items. It takes `after`, `limit` and `order`."""
        query = read_items_query(ListQuery, request)
        bounds = query.limit, state.settings.limits.max_body_bytes
        page = await store().items(
            _owner(request), conversation_id, *bounds, after=query.after, order=query.order
        )
        return await _reply(lambda: _listed(page))

    @router.get("/{conversation_id}/items/{item_id}")
    async def retrieve_item(conversation_id: str, item_id: str, request: Request) -> Response:
        read_items_query(DialectModel, request)
        item = await store().item(_owner(request), conversation_id, item_id)
        return await _reply(lambda: listed_item(item))

    @router.delete("/{conversation_id}/items/{item_id}")
    async def delete_item(conversation_id: str, item_id: str, request: Request) -> Any:
        return from_json(await store().delete_item(_owner(request), conversation_id, item_id))

    return router


def _owner(request: Request) -> bytes:
    return context_of(request.scope).owner


async def _new_items(
    body: ItemsBody, reader: BodyReader, state: ServerState, request: Request
) -> list[NewItem]:
    context = context_of(request.scope)
    if body.model:
        context.objections.reject_if_strict("model", "each response names its own model.")
    items = await ItemLoader(reader, state, context.owner).filled_in(body.items, "items")
    await asyncio.to_thread(check_items, items, context.objections)
    return await asyncio.to_thread(new_items, items)


def _listed(page: Page) -> Json:
    items = [listed_item(item) for item in page.items]
    return page_of(items, len(items)) | {"has_more": page.has_more}


async def _reply(build: Callable[[], Json]) -> Response:
    """Build a reply off the event loop, since items can be large."""
    json = await asyncio.to_thread(lambda: to_json(build()))
    return Response(json, media_type="application/json")
