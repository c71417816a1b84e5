"""The routes that describe the server."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from endturn import __version__
from endturn.backends.examples import example_for
from endturn.backends.models import Served
from endturn.core.errors import UnavailableError
from endturn.core.params.catalog import describe_parameters
from endturn.http.context import context_of
from endturn.http.state import ServerState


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
            "status": "failed" if served.model.failure else "ok",
            "parent": served.model.name if served.adapter else None,
            "example": example_for(served.backend)._asdict(),
        }

    def status(request: Request) -> dict[str, str]:
        """Return a probe's answer. Probes need no key, so it names no model."""
        if not any(model.failure for model in state.models):
            return {"status": "ok"}
        if "strict" in request.query_params:
            raise UnavailableError("A model has failed. /v1/models says which.")
        return {"status": "degraded"}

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
    async def health(request: Request) -> dict[str, str]:
        """Fails once every engine is dead or stalled, or with `?strict`, once any is."""
        state.check_health()
        return status(request)

    @router.get("/ready")
    async def ready(request: Request) -> dict[str, str]:
        """Like `/health`, but it also fails while the server drains."""
        state.check_ready()
        return status(request)

    @router.get("/version")
    async def version() -> dict[str, str]:
        first, *_ = state.models
        return {"version": __version__, "engine": first.backend.engine.name}

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        """Prometheus metrics. A named key sees only its own usage."""
        text = state.metrics.render(context_of(request.scope).key_name)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
