"""The route table."""

import difflib
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware

from endturn import __version__
from endturn.dialects.base import Body, GenerationBody
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.embeddings import EmbeddingBody
from endturn.dialects.forced_usage import with_forced_usage
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.tokens import DetokenizeBody, TokenizeBody
from endturn.errors import NotFoundError, shorten
from endturn.http.errors import HttpError
from endturn.http.middleware import RequestMiddleware
from endturn.http.openapi import document_bodies
from endturn.http.routes import tokens
from endturn.http.routes.adapters import ADAPTER_BODIES, adapter_routes
from endturn.http.routes.base import Handler, JsonRoute
from endturn.http.routes.embeddings import embed
from endturn.http.routes.explain import explain
from endturn.http.routes.generate import GenerationRoute
from endturn.http.routes.info import info_routes
from endturn.http.routes.responses import response_routes
from endturn.http.state import ServerState

_DIALECTS: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_QUERIES: dict[str, tuple[type[Body], Handler[Any]]] = {
    "/v1/messages/count_tokens": (MessagesBody, tokens.count_tokens),
    "/v1/responses/input_tokens": (ResponsesBody, tokens.count_input_tokens),
    "/v1/chat/completions/explain": (ChatBody, explain),
    "/v1/responses/explain": (ResponsesBody, explain),
    "/v1/messages/explain": (MessagesBody, explain),
    "/v1/embeddings": (EmbeddingBody, embed),
    "/tokenize": (TokenizeBody, tokens.tokenize),
    "/detokenize": (DetokenizeBody, tokens.detokenize),
}


def create_app(state: ServerState) -> FastAPI:
    settings = state.settings
    app = FastAPI(
        title="endturn",
        version=__version__,
        root_path=settings.root_path,
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        docs_url=None if settings.disable_fastapi_docs else "/docs",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
        exception_handlers={404: _no_such_route, 405: _wrong_method},
    )
    dialects = _DIALECTS
    if settings.enable_force_include_usage:
        dialects = {path: with_forced_usage(shape) for path, shape in dialects.items()}
    posts: dict[str, Response] = {
        **{path: GenerationRoute(state, shape) for path, shape in dialects.items()},
        **{path: JsonRoute(state, *query) for path, query in _QUERIES.items()},
    }
    for path, response in posts.items():
        _add_post(app, path, response)
    app.include_router(info_routes(state))
    app.include_router(response_routes(state))
    app.include_router(adapter_routes(state))
    document_bodies(
        app, {**ADAPTER_BODIES, **_DIALECTS, **{path: query[0] for path, query in _QUERIES.items()}}
    )

    app.add_middleware(RequestMiddleware, state=state, posts=posts)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["X-Request-Id", "X-Endturn-Ignored", "Retry-After"],
        )
    return app


def _add_post(app: FastAPI, path: str, response: Response) -> None:
    async def endpoint() -> Response:
        return response

    app.add_api_route(path, endpoint, methods=["POST"], name=path.removeprefix("/v1")[1:])


async def _no_such_route(request: Request, _: Exception) -> Response:
    path = shorten(request.scope["path"])
    docs = request.app.docs_url
    routes = [*request.app.openapi()["paths"], *([docs] if docs else [])]
    [nearest] = difflib.get_close_matches(path, routes, n=1, cutoff=0)
    hint = (
        f"The API is described at {docs}." if docs and path == "/" else f"Did you mean {nearest}?"
    )
    raise NotFoundError(None, f"There is no route {path}. {hint}", code="route_not_found")


async def _wrong_method(request: Request, error: Exception) -> Response:
    allowed = getattr(error, "headers", {})["Allow"]
    reason = f"{shorten(request.scope['path'])} takes {allowed}, not {request.method}."
    raise HttpError(405, "method_not_allowed", reason)
