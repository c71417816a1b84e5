"""The routes that describe the server."""

from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from endturn import __version__
from endturn.backends.models import Served
from endturn.http.state import ServerState
from endturn.params.catalog import describe_parameters


def info_routes(state: ServerState) -> APIRouter:
    router = APIRouter()

    def card(served: Served) -> dict[str, Any]:
        return {
            "id": served.name,
            "object": "model",
            "created": state.created,
            "owned_by": "endturn",
            "max_model_len": served.backend.context_length,
            "task": served.backend.task,
        }

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        cards = [card(state.models.resolve(name)) for name in state.models.names]
        return {"object": "list", "data": cards}

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        return card(state.models.resolve(model))

    @router.get("/v1/parameters")
    async def list_parameters(model: str | None = None) -> dict[str, Any]:
        """Every sampling parameter, with its effective default and whether it works here."""
        backend = state.models.resolve(model, "generate" if len(state.models) > 1 else None).backend
        data = [
            entry
            | {
                "default": backend.default_of(entry["name"]),
                "supported": entry["name"] in backend.supported,
            }
            for entry in describe_parameters()
        ]
        return {"object": "list", "engine": backend.engine.name, "data": data}

    @router.get("/health")
    async def health() -> dict[str, str]:
        """Fails once the engine is dead or stalled."""
        state.check_health()
        return {"status": "ok"}

    @router.get("/ready")
    async def ready() -> dict[str, str]:
        """Also fails while the server drains."""
        state.check_ready()
        return {"status": "ok"}

    @router.get("/version")
    async def version() -> dict[str, str]:
        first, *_ = state.models
        return {"version": __version__, "engine": first.backend.engine.name}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(state.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
