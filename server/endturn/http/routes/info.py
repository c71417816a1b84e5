"""The routes that describe the server."""

from typing import Any

from fastapi import APIRouter, Request

from endturn import __version__
from endturn.backends.examples import example_for
from endturn.backends.models import Models, Served
from endturn.core.params.catalog import describe_parameters
from endturn.http.context import context_of
from endturn.http.state import ServerState
from endturn.http.waiting import loaded


def info_routes(state: ServerState) -> APIRouter:
    router = APIRouter()

    def visible(request: Request) -> Models:
        return state.models_for(context_of(request.scope))

    def card(served: Served) -> dict[str, Any]:
        checkpoint = served.backend.checkpoint
        return {
            "id": served.name,
            "object": "model",
            "created": state.created,
            "owned_by": "endturn",
            "root": checkpoint.source.name if checkpoint else served.model.name,
            "permission": [],
            "max_model_len": served.backend.context_length,
            "task": served.backend.task,
            "status": state.pool.status(served.model),
            "parent": served.model.name if served.adapter else None,
            "example": example_for(served.backend)._asdict(),
        }

    @router.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        models = visible(request)
        cards = [card(models.resolve(name)) for name in models.names]
        return {"object": "list", "data": cards}

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str, request: Request) -> dict[str, Any]:
        return card(visible(request).resolve(model))

    @router.get("/v1/parameters")
    async def list_parameters(request: Request, model: str | None = None) -> dict[str, Any]:
        """Every sampling parameter, with its effective default and whether it works here."""
        models = visible(request)
        context = context_of(request.scope)
        found = models.resolve(model, "generate" if len(models) > 1 else None).model
        if found.idle_timeout is not None and not found.loads:  # Only its engine knows.
            context.model = found
            context.end_if_client_leaves()
            with state.sequences.borrow(context, 1):
                async with loaded(state, context):
                    pass
        backend = found.backend
        data = [
            entry
            | {
                "default": backend.default_of(entry["name"]),
                "supported": entry["name"] in backend.supported,
            }
            for entry in describe_parameters()
        ]
        return {"object": "list", "engine": backend.engine.name, "data": data}

    @router.get("/version")
    async def version() -> dict[str, str]:
        first, *_ = state.models
        return {"version": __version__, "engine": first.backend.engine.name}

    return router
