"""`/v1/files` and `/v1/batches`."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.core.objections import Objections
from endturn.dialects.batches import BatchBody, FileBody, Lifetime
from endturn.dialects.validation import validate
from endturn.http.batch_client import offer_of
from endturn.http.body import BodyReader
from endturn.http.context import context_of
from endturn.http.form import receive_form
from endturn.http.routes.download import download
from endturn.http.routes.paging import ListQuery, page_of, read_query
from endturn.http.routes.table import IN_BATCHES
from endturn.http.state import ServerState
from endturn.http.stored_items import NO_STORE
from endturn.store.batches import ENDED, MODELS, NEEDS, BatchStore, errors_of
from endturn.store.objects import Object, ObjectTable

_MAX_NAME_LENGTH = 255


class FileQuery(ListQuery):
    limit: int = Field(10_000, ge=1, le=10_000)
    purpose: str | None = None


def file_routes(state: ServerState) -> APIRouter:
    router = APIRouter(prefix="/v1/files")

    @router.post("")
    async def upload_file(request: Request) -> Object:
        """Stores a batch's input, with a JSON request on each line, or a text for `input_file`."""
        files, context = _store(state).files, context_of(request.scope)
        limit = "--max-file-bytes", state.settings.limits.max_file_bytes
        async with receive_form(request, state, *limit) as (upload, fields):
            body = validate(FileBody, fields | {"file": b""}, context.objections)
            seconds = _seconds("expires_after", body.expires_after, state, context.objections)
            name = (upload.filename or "upload")[:_MAX_NAME_LENGTH]
            return await files.add(context.owner, upload.file, name, seconds, body.purpose)

    @router.get("")
    async def list_files(request: Request) -> Object:
        query = read_query(FileQuery, request)
        return await _list(_store(state).files.table, request, query, query.purpose)

    @router.get("/{file_id}")
    async def retrieve_file(file_id: str, request: Request) -> Object:
        return await _get(_store(state).files.table, request, "file_id", file_id)

    @router.get("/{file_id}/content")
    async def download_file(file_id: str, request: Request) -> Response:
        files = _store(state).files
        file = await _get(files.table, request, "file_id", file_id)
        return await download(files.contents, file, request.headers)

    @router.delete("/{file_id}")
    async def delete_file(file_id: str, request: Request) -> Object:
        if not await _store(state).files.delete(context_of(request.scope).owner, file_id):
            raise _not_found("file_id", file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    return router


def batch_routes(state: ServerState) -> APIRouter:
    router = APIRouter(prefix="/v1/batches")

    @router.post("")
    async def create_batch(request: Request) -> Object:
        """First upload the requests with `POST /v1/files`, and put its `id` in `input_file_id`."""
        store, context = _store(state), context_of(request.scope)
        with BodyReader(state, context) as reader:
            body, objections = await reader.read(BatchBody, request.receive), context.objections
        if (endpoint := "/" + body.endpoint.strip("/ ")) not in IN_BATCHES:
            raise RequestError("endpoint", f"must be one of {', '.join(IN_BATCHES)}.")
        if body.model:
            objections.reject_unless_warn("model", "each line's body names its model.")
        await _get(store.files.table, request, "input_file_id", body.input_file_id)
        fields = body.model_dump(include={"input_file_id", "completion_window", "metadata"})
        if seconds := _seconds(
            "output_expires_after", body.output_expires_after, state, objections
        ):
            fields["output_expires_after"] = {"anchor": "created_at", "seconds": seconds}
        models = offer_of(state, context.owner, endpoint).fingerprints()
        fields |= {"endpoint": endpoint, MODELS: models}
        return await _shown(await store.add(context.owner, fields), state, request)

    @router.get("")
    async def list_batches(request: Request) -> Object:
        page = await _list(_store(state).table, request, read_query(ListQuery, request))
        return page | {"data": [await _shown(batch, state, request) for batch in page["data"]]}

    @router.get("/{batch_id}")
    async def retrieve_batch(batch_id: str, request: Request) -> Object:
        batch = await _get(_store(state).table, request, "batch_id", batch_id)
        return await _shown(batch, state, request)

    @router.post("/{batch_id}/cancel")
    async def cancel_batch(batch_id: str, request: Request) -> Object:
        """Cancels the batch. The results so far are kept."""
        if not (batch := await _store(state).cancel(context_of(request.scope).owner, batch_id)):
            raise _not_found("batch_id", batch_id)
        if batch["status"] not in ("cancelling", "cancelled"):
            raise RequestError("batch_id", f"the batch has ended: its status is {batch['status']}.")
        return await _shown(batch, state, request)

    return router


async def _shown(stored: Object, state: ServerState, request: Request) -> Object:
    """Return the batch as its caller sees it, with the reason if it waits for another server."""
    batch = {name: value for name, value in stored.items() if name not in (MODELS, NEEDS)}
    if batch["status"] in (*ENDED, "cancelling"):
        return batch
    offer = offer_of(state, context_of(request.scope).owner, batch["endpoint"])
    lacking = offer.lacking(stored.get(NEEDS, {}))
    if lacking and not await _store(state).is_running(batch["id"]):
        # Only the lines' own names are shown, since a key must not learn of other keys' models.
        names = ", ".join(f"'{name}'" if name else "lines that name none" for name in lacking)
        reason = (
            f"This server lacks the model or the settings that the batch has for {names}. "
            "It goes on only on a server that has them. Cancel it to get its results so far."
        )
        batch["errors"] = errors_of("model_changed", reason)
    return batch


def _store(state: ServerState) -> BatchStore:
    if state.batches is None:
        raise NotFoundError(None, NO_STORE.capitalize(), code="route_not_found")
    return state.batches


def _seconds(
    param: str, lifetime: Lifetime | None, state: ServerState, objections: Objections
) -> int | None:
    """Return a file's requested lifetime, and object if the store keeps nothing that long."""
    if lifetime and lifetime.seconds > (limit := state.settings.max_store_age):
        objections.reject_unless_warn(param, f"files are kept for {limit:.0f} s (--max-store-age).")
    return lifetime.seconds if lifetime else None


async def _get(table: ObjectTable, request: Request, param: str, object_id: str) -> Object:
    if not (found := await table.get(context_of(request.scope).owner, object_id)):
        raise _not_found(param, object_id)
    return found


async def _list(
    table: ObjectTable, request: Request, query: ListQuery, purpose: str | None = None
) -> Object:
    owner = context_of(request.scope).owner
    items = await table.page(owner, query.after, query.limit + 1, query.order, purpose)
    if items is None:
        raise _not_found("after", query.after or "")
    return page_of(items, query.limit)


def _not_found(param: str, object_id: str) -> NotFoundError:
    reason = "It has expired or was deleted, or it was made with another API key."
    return NotFoundError(param, f"'{shorten(object_id)}' is not stored. {reason}")
