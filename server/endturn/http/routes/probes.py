"""The routes that tell an orchestrator or a load balancer how the server is doing."""

import asyncio
from argparse import ArgumentTypeError
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from endturn import serving
from endturn.backends.examples import FIRST_PROMPT
from endturn.backends.models import Models, ServedModel
from endturn.core.concurrency import gather
from endturn.core.errors import RequestError, UnavailableError
from endturn.core.objections import Objections
from endturn.core.options import values
from endturn.dialects.completions import CompletionBody
from endturn.http.context import context_of
from endturn.http.state import ServerState

_PROGRESS_TICK = 0.05


def probe_routes(state: ServerState) -> APIRouter:
    router = APIRouter()

    def status(request: Request) -> dict[str, str]:
        """Return a probe's answer. Most probes need no key, so it names no model."""
        if not any(model.failure for model in state.models):
            return {"status": "ok"}
        if "strict" in request.query_params:
            raise UnavailableError("A model has failed. /v1/models says which.")
        return {"status": "degraded"}

    @router.get("/health")
    @router.get("/ping")
    @router.post("/ping")
    async def health(request: Request) -> dict[str, str]:
        """Fails once every engine is dead or stalled, or with `?strict`, once any is."""
        state.check_health()
        return status(request)

    @router.get("/ready")
    async def ready(request: Request) -> dict[str, str]:
        """Like `/health`, but it also fails while the server drains."""
        state.check_ready()
        return status(request)

    @router.get("/health_generate")
    async def health_generate(request: Request, timeout_s: str = "20") -> dict[str, str]:
        """Like `/ready`, but each loaded model that generates must also take a step in time."""
        try:
            seconds = values.positive_seconds(timeout_s)
        except ArgumentTypeError:
            raise RequestError("timeout_s", "must be a number of seconds above 0.") from None
        state.check_ready()
        context_of(request.scope).end_if_client_leaves()
        local = [model for model in state.models if model.backend.checkpoint and not model.failure]
        try:
            async with asyncio.timeout(seconds):
                await gather(take_step(model) for model in local if model.can("generate"))
        except TimeoutError:
            raise UnavailableError(f"An engine took no step in {seconds:g} s.") from None
        return status(request)

    async def take_step(model: ServedModel) -> None:
        with state.pool.probing(model) as is_loaded:
            if is_loaded:
                await advance(model)

    async def advance(model: ServedModel) -> None:
        """Wait until the engine advances. A busy one gets no probe, which would only queue."""
        engine = model.backend.engine
        if (before := engine.progress()) is not None:
            while engine.progress() == before:  # noqa: ASYNC110
                await asyncio.sleep(_PROGRESS_TICK)
            return
        fields = {"model": model.name, "max_tokens": 1, **FIRST_PROMPT}
        body = CompletionBody.model_validate(fields)
        reply = await serving.reply_to(Models(model), body, Objections.silent())
        try:
            await reply.collect()
        finally:
            await reply.aclose()

    @router.get("/load")
    async def load(request: Request) -> dict[str, Any]:
        """The number of requests that are running. A named key sees only its own."""
        caller = context_of(request.scope)
        if caller.key_name:
            count = sum(bool(each.model) for each in state.contexts if each.owner == caller.owner)
        else:
            count = int(sum(s.value for s in state.metrics.samples({"endturn_requests_running"})))
        return {"server_load": count}

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        """Prometheus metrics. A named key sees only its own usage."""
        text = state.metrics.render(context_of(request.scope).key_name)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
