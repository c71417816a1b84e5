"""`POST /v1/load_lora_adapter` and `/v1/unload_lora_adapter`, as vLLM has them."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from endturn.backends.adapters import AdapterFolder
from endturn.backends.models import Models, ServedModel
from endturn.core.errors import NotFoundError, RequestError, UnavailableError
from endturn.core.objections import unsupported_error
from endturn.dialects.adapters import AdapterBody, LoadAdapterBody, UnloadAdapterBody
from endturn.http.auth import require_operator
from endturn.http.body import BodyReader, ShapeT
from endturn.http.context import RequestContext, context_of
from endturn.http.state import ServerState
from endturn.http.waiting import loaded

log = logging.getLogger(__name__)


def adapter_routes(state: ServerState) -> APIRouter:
    router = APIRouter(default_response_class=PlainTextResponse)
    lock = asyncio.Lock()

    @asynccontextmanager
    async def changing(shape: type[ShapeT], request: Request) -> AsyncIterator[ShapeT]:
        """Read the body and take the lock, since a name looks free until its load has ended."""
        with BodyReader(state, context_of(request.scope)) as reader:
            body = await reader.read(shape, request.receive)
            async with lock:
                yield body

    @asynccontextmanager
    async def folder_of(
        model: ServedModel, context: RequestContext
    ) -> AsyncIterator[AdapterFolder]:
        async with loaded(state, context):
            assert model.adapter_folder
            yield model.adapter_folder
        if model not in state.models:
            raise UnavailableError(f"A reload has replaced '{model.name}'. Send the request again.")

    @router.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> str:
        """Needs --runtime-lora-dir. `lora_path` names an adapter's folder inside that one."""
        context = _operator_context(request)
        _with_folders(state.models)
        async with changing(LoadAdapterBody, request) as body:
            name = body.lora_name
            if body.is_3d_lora_weight:
                raise unsupported_error("is_3d_lora_weight", "such adapters are not loaded here.")
            model = context.model = _base(state.models, body, _with_folders(state.models))
            may_replace = name in model.backend.adapters
            if name in state.models.names and not (may_replace and body.load_inplace):
                way_out = "Set load_inplace to replace it." if may_replace else "Choose another."
                raise RequestError("lora_name", f"'{name}' is served already. {way_out}")
            async with folder_of(model, context) as folder:
                await folder.load(name, body.lora_path)
        log.info("Loaded the adapter '%s'.", name)
        return f"Success: LoRA adapter '{name}' added successfully."

    @router.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> str:
        """Needs --runtime-lora-dir. Requests that have begun on the adapter run to their end."""
        context = _operator_context(request)
        _with_folders(state.models)
        async with changing(UnloadAdapterBody, request) as body:
            name = body.lora_name
            if body.lora_int_id is not None:  # The name says which, as in vLLM.
                context.objections.ignore("lora_int_id")
            owners = [m for m in _with_folders(state.models) if name in m.backend.adapters]
            if not owners:
                reason = f"no adapter '{name}' is loaded."
                raise NotFoundError("lora_name", reason, code="adapter_not_found")
            model = context.model = _base(state.models, body, owners)
            async with folder_of(model, context) as folder:
                if name in model.backend.adapters:  # It is gone if it did not load again.
                    folder.unload(name)
        log.info("Unloaded the adapter '%s'.", name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    return router


def _operator_context(request: Request) -> RequestContext:
    """Return the request's context, or refuse a tenant, since an adapter answers every caller."""
    context = context_of(request.scope)
    require_operator(context.key_name, "load or unload adapters")
    return context


def _with_folders(models: Models) -> list[ServedModel]:
    """Return the models whose adapters can change, or refuse the route if there are none."""
    if found := [model for model in models if model.adapter_folder]:
        return found
    reason = "Adapters change at run time only on a server started with --runtime-lora-dir."
    raise NotFoundError(None, reason, code="route_not_found")


def _base(models: Models, body: AdapterBody, able: list[ServedModel]) -> ServedModel:
    """Return the adapter's base model: the one that the body names, or the only `able` one."""
    chosen = [models.resolve(body.model).model] if body.model else able
    if len(chosen) > 1 or chosen[0] not in able:
        names = " or ".join(f"'{model.name}'" for model in able)
        raise RequestError("model", f"name the adapter's base model: {names}.")
    chosen[0].check_health()
    return chosen[0]
