"""Build the ASGI app from the routes and the middleware."""

import difflib
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic import create_model, model_validator

from endturn import __version__
from endturn.core.errors import NotFoundError, shorten
from endturn.dialects.base import GenerationBody
from endturn.dialects.openai_common import OpenAIBody
from endturn.http.admission import RATE_HEADERS
from endturn.http.errors import HttpError
from endturn.http.middleware import RequestMiddleware
from endturn.http.openapi import serve_document
from endturn.http.pages import page_routes
from endturn.http.reloading import Reloader
from endturn.http.routes.adapters import adapter_routes
from endturn.http.routes.admin import admin_routes
from endturn.http.routes.audio import AudioRoute
from endturn.http.routes.batches import batch_routes, file_routes
from endturn.http.routes.borrowed import borrowed_posts, borrowed_routes
from endturn.http.routes.conversations import conversation_routes
from endturn.http.routes.generate import GenerationRoute
from endturn.http.routes.info import info_routes
from endturn.http.routes.invocations import InvocationRoute
from endturn.http.routes.json_route import JsonRoute
from endturn.http.routes.probes import probe_routes
from endturn.http.routes.responses import response_routes
from endturn.http.routes.table import AUDIO, DIALECTS, QUERIES
from endturn.http.state import ServerState

_CLOSE_ROUTE = 0.8


def create_app(state: ServerState, reloader: Reloader | None = None) -> FastAPI:
    settings = state.settings
    has_pages = not settings.disable_fastapi_docs
    app = FastAPI(
        title="endturn",
        version=__version__,
        root_path=settings.root_path,
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={404: partial(_no_such_route, has_pages), 405: _wrong_method},
    )
    dialects = DIALECTS
    if settings.enable_force_include_usage:
        dialects = {path: _with_forced_usage(shape) for path, shape in dialects.items()}
    posts: dict[str, Response] = {
        **{path: GenerationRoute(state, shape) for path, shape in dialects.items()},
        **{path: JsonRoute(state, *query) for path, query in QUERIES.items()},
        **{path: AudioRoute(state, shape) for path, shape in AUDIO.items()},
    }
    posts["/invocations"] = InvocationRoute(state, posts)
    for path, response in posts.items():
        _add_post(app, path, response)
    posts |= borrowed_posts(state, posts)
    app.include_router(borrowed_routes(state))
    app.include_router(probe_routes(state))
    app.include_router(admin_routes(state, reloader))
    app.include_router(conversation_routes(state))
    for routes in (info_routes, response_routes, file_routes, batch_routes, adapter_routes):
        app.include_router(routes(state))
    if has_pages:
        serve_document(app, state)
        app.include_router(page_routes())

    app.add_middleware(RequestMiddleware, state=state, posts=posts)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["X-Request-Id", "X-Endturn-Ignored", "Retry-After", *RATE_HEADERS],
        )
    return app


def _with_forced_usage(shape: type[GenerationBody]) -> type[GenerationBody]:
    """Return a body whose streams carry usage whatever the client asks, for a gateway to meter."""
    if not issubclass(shape, OpenAIBody):  # The other dialects' streams always carry it.
        return shape

    def force(body: Any) -> Any:
        if not body.stream:
            return body
        both = {"include_usage": True, "continuous_usage_stats": True}
        options = body.stream_options.model_copy(update=both)
        return body.model_copy(update={"stream_options": options})

    validators: dict[str, Any] = {"_force_usage": model_validator(mode="after")(force)}
    return create_model(shape.__name__, __base__=shape, __validators__=validators)


def _add_post(app: FastAPI, path: str, response: Response) -> None:
    async def endpoint() -> Response:
        return response

    app.add_api_route(path, endpoint, methods=["POST"], name=path.removeprefix("/v1")[1:])


async def _no_such_route(has_pages: bool, request: Request, _: Exception) -> Response:
    path = shorten(request.scope["path"])
    routes = [*request.app.openapi()["paths"], *(["/docs"] if has_pages else [])]
    reason = f"There is no route {path}."
    # A base URL's `/v1` is often missing or doubled, and it makes unrelated routes look alike.
    by_name = {route.removeprefix("/v1"): route for route in routes}
    if near := difflib.get_close_matches(path.rpartition("/v1")[2], by_name, 1, _CLOSE_ROUTE):
        reason += f" Did you mean {by_name[near[0]]}?"
    elif has_pages:
        reason += " The routes are listed at /docs."
    raise NotFoundError(None, reason, code="route_not_found")


async def _wrong_method(request: Request, error: Exception) -> Response:
    allowed = getattr(error, "headers", {})["Allow"]
    reason = f"{shorten(request.scope['path'])} takes {allowed}, not {request.method}."
    raise HttpError(405, "method_not_allowed", reason)
