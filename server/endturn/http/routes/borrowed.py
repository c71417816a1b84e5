"""The one adapter through which a request reaches a handler of vLLM's, behind our guards."""

import asyncio
from collections.abc import Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl

import httpx
from fastapi import APIRouter
from fastapi.exceptions import RequestValidationError
from pydantic import create_model
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endturn.backends.borrowed import Borrowed
from endturn.backends.models import Served
from endturn.core.errors import NotFoundError, RequestError
from endturn.core.metering import BYTES_PER_TOKEN, TOKENS_PER_AUDIO_SECOND, current_meter
from endturn.dialects.base import Body, event
from endturn.dialects.errors import openai_error
from endturn.dialects.unknown_fields import UnsupportedField, ignorable
from endturn.dialects.validation import first_refusal, validate
from endturn.engines.handlers import Call, Route
from endturn.generation.run.pacing import current_slots
from endturn.http.auth import require_operator
from endturn.http.body import BodyReader
from endturn.http.content_log import log_prompts, texts_in
from endturn.http.context import RequestContext, context_of
from endturn.http.errors import over_limit
from endturn.http.form import receive_form
from endturn.http.routes.generative_scoring import tokenize_texts
from endturn.http.routes.pooling import taking_places
from endturn.http.routes.vllm_table import BORROWED, REFUSED, SHARED
from endturn.http.state import ServerState
from endturn.http.waiting import loaded

_JSON = "application/json"


class _BorrowedBody(Body):
    """The base of a borrowed route's schema. vLLM declares the other fields, and checks them."""

    HINTS = frozenset({"user"})
    UNSUPPORTED = {  # noqa: RUF012
        "priority": UnsupportedField("it needs --scheduling-policy priority.", 0),
        "media_io_kwargs": UnsupportedField("endturn loads the images itself."),
        "vllm_xargs": ignorable("it is not passed to the engine on this route."),
    }


_NEVER_PASSED = {"chat_template", "media_io_kwargs", "vllm_xargs", "file", *Body.model_fields}


def borrowed_posts(state: ServerState, ours: Mapping[str, ASGIApp]) -> dict[str, Response]:
    """Return the routes that run a model. They wrap those of `ours` that a model may need."""
    return {
        **{r.path: BorrowedRoute(state, r) for r in BORROWED if r.task},
        **{r.path: BorrowedRoute(state, r, ours[r.path]) for r in SHARED},
    }


def borrowed_routes(state: ServerState) -> APIRouter:
    """Return every borrowed and refused route. Their schemas are vLLM's, so /docs has none."""
    router = APIRouter(include_in_schema=False)

    def add(path: str, methods: list[str], answer: Response | str) -> None:
        async def endpoint() -> Response:
            if isinstance(answer, str):
                raise NotFoundError(None, f"{path} is not served: {answer}", code="route_not_found")
            return answer

        router.add_api_route(path, endpoint, methods=methods)

    for route in BORROWED:
        add(route.path, [route.method], BorrowedRoute(state, route))
    for path, reason in REFUSED.items():
        add(path, ["GET", "POST", "DELETE"], reason)
    return router


class BorrowedRoute(Response):
    """Reads a request within the limits, finds its model, and hands it to that model's handler."""

    def __init__(self, state: ServerState, route: Route, ours: ASGIApp | None = None) -> None:
        """`ours` serves the models that do not need the handler."""
        self.background = None
        self._state = state
        self._route = route
        self._ours = ours

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, route, context = self._state, self._route, context_of(scope)
        if self._ours and not any(model.borrows(route.task) for model in state.models):
            return await self._ours(scope, receive, send)
        if route.is_for_operators:
            require_operator(context.key_name, f"call {route.path}")
        received: list[Message] = []

        async def record() -> Message:
            message = await receive()
            if self._ours:
                received.append(message)
            return message

        async def replay() -> Message:
            return received.pop(0) if received else await receive()

        if route.task == "transcribe":
            limit = "--max-body-bytes", state.settings.limits.max_body_bytes
            async with receive_form(Request(scope, record), state, *limit) as (file, data):
                if served := self._resolve(data, scope):
                    context.model = served.model  # A reload must not close it meanwhile.
                    return await self._serve(served, data, scope, await file.read())
        else:
            with BodyReader(state, context) as reader:
                is_empty = not route.task and not _has_body(context)
                data = {} if is_empty else await reader.read_json(record, dict)
                if served := self._resolve(data, scope):
                    return await self._serve(served, data, scope)
        assert self._ours
        return await self._ours(scope, replay, send)

    def _resolve(self, data: dict[str, Any], scope: Scope) -> Served | None:
        """Return the request's model, or None if our own route serves that model."""
        route, models = self._route, self._state.models_for(context_of(scope))
        name = data.get("model")
        if not route.task:
            name = dict(parse_qsl(scope["query_string"].decode("latin-1"))).get("model", name)
        if not isinstance(name, str | None):
            raise RequestError("model", "must be a string.")
        if self._ours:
            served = models.resolve(name, route.task)
            return served if served.model.borrows(route.task) else None
        named = [models.resolve(name, None).model] if name and name in models.names else models
        lent = {models.names_of(model)[0]: model.borrowed for model in named if model.borrowed}
        if not lent:
            reason = f"{route.path} is served only for a model that runs with --engine vllm."
            raise RequestError(None, reason, code="unsupported_route")
        if not route.task and not name:
            able = [each for each in lent if not _missing_switches(route, lent[each])]
            if able[1:]:
                reason = f"add ?model= to the URL, with one of {', '.join(map(repr, able))}."
                raise RequestError("model", reason, code="missing_parameter")
            name = (able or list(lent))[0]
        return models.resolve(name, route.task)

    async def _serve(
        self, served: Served, data: dict[str, Any], scope: Scope, file: bytes | None = None
    ) -> None:
        state, route, context = self._state, self._route, context_of(scope)
        context.model = served.model
        served.model.check_health()
        if not (borrowed := served.model.borrowed):
            reason = f"{route.path} needs --engine vllm, and '{served.model.name}' has another."
            raise RequestError("model", reason, code="unsupported_route")
        if route.is_for_operators and served.model.idle_timeout is not None:
            reason = (
                f"{route.path} needs an engine that stays, and '{served.model.name}' has an "
                "--idle-timeout."
            )
            raise RequestError("model", reason, code="unsupported_route")
        if missing := _missing_switches(route, borrowed):
            reason = f"{route.path} needs a server started with {' and '.join(missing)}."
            raise NotFoundError(None, reason, code="route_not_found")
        if route.task:  # A control call runs to its end even if its client leaves.
            context.end_if_client_leaves()
        with state.sequences.borrow(context, 1) if route.task else nullcontext():
            async with loaded(state, context):
                await self._hand_over(served, data, scope, file)

    async def _hand_over(
        self, served: Served, data: dict[str, Any], scope: Scope, file: bytes | None
    ) -> None:
        state, route, context = self._state, self._route, context_of(scope)
        borrowed = served.model.borrowed
        assert borrowed
        if not route.task:
            body = await self._checked(data, borrowed, context)
            content = to_json(body) if _has_body(context) else b""
            call = Call(route, scope["query_string"], content, _JSON, served.name)
            return await _run(call, borrowed, body, context)

        body = await self._checked(data, borrowed, context) | {"model": borrowed.handlers.name}
        log_prompts(state.settings, context, texts_in(body))
        with taking_places(*self._count(body), served, state, context):
            if route.path == "/generative_scoring":
                await tokenize_texts(body, served.backend, state.settings.limits, context)
            meter, seconds = current_meter.get(), 0.0
            if file is None:
                if meter:
                    await meter.admit_estimate(await asyncio.to_thread(_text_bytes, body))
                await borrowed.inline_images(body, context.cache_scope)
                content, kind = await asyncio.to_thread(to_json, body), _JSON
            else:
                seconds = await borrowed.check_recording(file)
                if meter:
                    await meter.admit(round(seconds * TOKENS_PER_AUDIO_SECOND))
                content, kind = _as_form(body, file)
            call = Call(route, b"", content, kind, served.name, served.adapter)
            call.cache_scope, call.slots = context.cache_scope, current_slots()
            call.meter, call.usage.audio_seconds = meter if file is None else None, seconds
            call.vector_bytes_left = state.settings.limits.max_body_bytes
            try:
                return await _run(call, borrowed, body, context)
            finally:
                if call.usage.prompt_tokens:
                    context.usage, served.model.is_warm = call.usage, True

    async def _checked(
        self, data: dict[str, Any], borrowed: Borrowed, context: RequestContext
    ) -> dict[str, Any]:
        """Return the fields for the handler, and object to the others, which vLLM would ignore."""
        if (known := await borrowed.handlers.fields(self._route, data.keys())) is None:
            return data
        # A form's list is declared as `name[]`, and has been read as `name`.
        spelt = {name.removesuffix("[]"): name for name in known - _NEVER_PASSED}
        body = validate(_schema(frozenset(spelt)), data, context.objections)
        context.adopt_id(body.request_id)
        return {spelt[name]: value for name, value in data.items() if name in spelt}

    def _count(self, body: dict[str, Any]) -> tuple[str, int]:
        """Return the field that asks for the most sequences, and their number."""
        counts = {"input": 1}
        for name, value in body.items():
            if isinstance(value, list) and value and not _is_one_input(name, value[0]):
                counts[name] = len(value)
        # A recording's `n` is the number of its choices or beams, and a form sends it as text.
        width, limit = str(body.get("n", 1)), self._state.settings.limits.max_sequences_per_request
        if not (width.isascii() and width.isdecimal() and len(width) < 10):
            raise RequestError("n", "must be a whole number.")
        if int(width) > limit:
            what = f"the request needs {width} sequences"
            raise over_limit("n", what, "--max-sequences-per-request", limit)
        return max((counts | {"n": int(width)}).items(), key=lambda item: item[1])


async def _run(
    call: Call, borrowed: Borrowed, body: dict[str, Any], context: RequestContext
) -> None:
    async def send(message: Message) -> None:
        if dict(message.get("headers", ())).get(b"content-type", b"").startswith(b"text/event"):
            context.error_event = lambda error: event(openai_error(error))
        await context.send(message)

    try:
        await borrowed.handlers.run(call, send)
    except RequestValidationError as error:
        details: list[Any] = [each | {"loc": each["loc"][1:]} for each in error.errors()[:16]]
        query = dict(parse_qsl(call.query.decode("latin-1")))
        raise first_refusal(details, query | body, {}) from None


@lru_cache(maxsize=256)
def _schema(names: frozenset[str]) -> type[_BorrowedBody]:
    fields: dict[str, Any] = dict.fromkeys(names, (Any, None))
    return create_model("BorrowedBody", __base__=_BorrowedBody, **fields)


def _missing_switches(route: Route, borrowed: Borrowed) -> list[str]:
    return [switch for switch in route.switches if switch not in borrowed.handlers.switches]


def _text_bytes(value: Any) -> int:
    """Return the size of the texts and token ids in a body, without its inline images."""
    if isinstance(value, dict | list):
        return sum(map(_text_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return 0 if value.startswith("data:") else len(value)
    return BYTES_PER_TOKEN


def _has_body(context: RequestContext) -> bool:
    headers = context.headers
    return b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > 0


def _is_one_input(name: str, first: Any) -> bool:
    """Say whether a list that starts with this item is one input: token ids, or a conversation."""
    is_chat = name in ("messages", "input") and isinstance(first, dict) and "role" in first
    return is_chat or isinstance(first, int)


def _as_form(fields: dict[str, Any], file: bytes) -> tuple[bytes, str]:
    """Return the bytes and the content type of a form with only the checked fields."""
    texts = {k: to_json(v).decode() if isinstance(v, dict) else v for k, v in fields.items()}
    form = httpx.Request("POST", "/", data=texts, files={"file": ("recording", file)})
    return form.read(), form.headers["content-type"]
