"""Load the stored items and files that a request to Responses or Conversations refers to."""

import asyncio

from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.core.objections import unsupported_error
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.responses.files import as_text, encode_file, not_text
from endturn.dialects.responses.items import InputPart, Item, ItemReference, stored_files
from endturn.dialects.responses.stored import unpack
from endturn.http.body import BodyReader
from endturn.http.context import RequestContext
from endturn.http.errors import over_limit
from endturn.http.state import ServerState
from endturn.store.contents import GoneError
from endturn.store.database import StoreUnavailableError

NO_STORE = "this server stores nothing (--no-store)."
_RESEND = "Send the whole conversation as input."


def not_stored(stored_id: str) -> str:
    """Return one message for every cause, so that it reveals nothing of another key's data."""
    return (
        f"'{shorten(stored_id)}' is not stored. It has expired or was deleted, or it was made "
        "with store false, with another API key or by another server."
    )


async def with_stored_items(
    body: ResponsesBody,
    reader: BodyReader,
    state: ServerState,
    context: RequestContext,
    *,
    adds_turn: bool = False,
) -> ResponsesBody:
    """Return the body with its stored items filled in, and `store` off if it cannot be stored.

    With `adds_turn`, the body's conversation must have room for the input and what it refers to.
    """
    loader, store, sent = ItemLoader(reader, state, context.owner), state.responses, reader.size
    earlier, own = await loader.history(body), body.own_items
    history_size = reader.size - sent
    items = await loader.filled_in(own, "input")
    if adds_turn and state.conversations and body.conversation_id:
        size = reader.size - history_size
        await state.conversations.admit(context.owner, body.conversation_id, size)
    if earlier is not None or items is not own:
        body = body.with_stored(earlier, items)
    if body.background and context.is_batched:  # A batch's result is the finished response.
        context.objections.ignore("background")
        body = body.model_copy(update={"background": False})
    if body.store and not (store and reader.size <= store.max_bytes):
        reason = "the input is over --max-store-bytes." if store else NO_STORE
        if body.background:
            raise unsupported_error("background", f"its result must be stored, and {reason}")
        if store or "store" in body.model_fields_set:
            context.objections.reject_if_strict("store", reason)
        body = body.model_copy(update={"store": False})
    if body.store and store and adds_turn and store.database.is_away:
        if body.background or "store" in body.model_fields_set:
            raise StoreUnavailableError
        # Clients send this default unasked, and most of them never come back for the response.
        context.objections.ignore("store")
        body = body.model_copy(update={"store": False})
    return body


class ItemLoader:
    """Loads one owner's stored data for a request. What it loads counts as part of the body."""

    def __init__(self, reader: BodyReader, state: ServerState, owner: bytes) -> None:
        self._reader = reader
        self._state = state
        self._limits = state.settings.limits
        self._owner = owner

    async def history(self, body: ResponsesBody) -> list[Item] | None:
        """Return the items that come before the input, or None if the body names none."""
        if not (param := body.history_field):
            return None
        responses, conversations = self._state.responses, self._state.conversations
        if not (responses and conversations):
            raise unsupported_error(param, f"{NO_STORE} {_RESEND}")
        limit, has_more = self._limits.max_messages, False
        if body.conversation_id:
            page, has_more = await conversations.items(
                self._owner, body.conversation_id, limit, self._limits.max_body_bytes, param=param
            )
            texts = [item.json for item in page]
        else:
            previous = body.previous_response_id
            stored = await responses.conversation(self._owner, previous, with_output=True)
            if stored is None:
                reason = f"{not_stored(previous)} {_RESEND}"
                raise RequestError(param, reason, code="previous_response_not_found")
            texts = [item.json for item in stored]
        self._count(param, sum(map(len, texts)))
        if (count := len(texts) + len(body.own_items)) > limit or has_more:
            what = f"the conversation has {'over ' * has_more}{count} items"
            raise over_limit(param, what, "--max-messages", limit)
        return await asyncio.to_thread(lambda: [unpack(text) for text in texts])

    async def filled_in(self, items: list[Item], param: str) -> list[Item]:
        """Replace each reference with its item, and give each file id its content.

        The same list comes back if it has neither.
        """
        if references := {
            i: each.id for i, each in enumerate(items) if type(each) is ItemReference
        }:
            referred = await self._referred(references, param)
            items = [referred.get(i, item) for i, item in enumerate(items)]
        if files := stored_files(items):
            items = list(items)
        for i, field, places in files:
            parts = list(getattr(items[i], field))
            for j in places:
                parts[j] = await self._with_content(parts[j], f"{param}[{i}].{field}[{j}].file_id")
            items[i] = items[i].model_copy(update={field: parts})
        return items

    async def _referred(self, references: dict[int, str], param: str) -> dict[int, Item]:
        first = f"{param}[{min(references)}]"
        if not (store := self._state.responses):
            raise unsupported_error(first, f"{NO_STORE} {_RESEND}")
        ids = list(references.values())
        found, texts = await store.items(self._owner, ids, self._limits.max_body_bytes), {}
        for (place, item_id), json in zip(references.items(), found, strict=False):
            if json is None:
                reason = f"{not_stored(item_id)} Send the item itself."
                raise NotFoundError(f"{param}[{place}]", reason, code="item_not_found")
            texts[place] = json
        self._count(first, sum(map(len, texts.values())))
        return await asyncio.to_thread(lambda: {i: unpack(text) for i, text in texts.items()})

    async def _with_content(self, part: InputPart, param: str) -> InputPart:
        """Copy the file into the part, so that the conversation stays whole without the file."""
        if not self._state.batches:
            raise unsupported_error(param, f"{NO_STORE} Send the content as file_data.")
        files, file_id = self._state.batches.files, part.file_id or ""
        reason = "It has expired or was deleted, or it was made with another API key."
        missing = NotFoundError(param, f"'{shorten(file_id)}' is not stored. {reason}")
        if not (file := await files.table.get(self._owner, file_id)):
            raise missing
        self._count(param, file["bytes"] * 4 // 3)  # It is kept in base64.
        try:
            pieces = [piece async for piece in files.contents.read(file_id)]
        except GoneError:
            raise missing from None

        def encode() -> str:
            if as_text(content := b"".join(pieces)) is None:
                raise unsupported_error(param, not_text(file["filename"]))
            return encode_file(content)

        file_data = await asyncio.to_thread(encode)
        name = part.filename or file["filename"]
        return part.model_copy(update={"file_data": file_data, "filename": name})

    def _count(self, param: str, size: int) -> None:
        if self._reader.size + size > (limit := self._limits.max_body_bytes):
            what = "with its stored items, the body has too many bytes"
            raise over_limit(param, what, "--max-body-bytes", limit, 413)
        self._reader.count(size)
