"""The one middleware, through which every request enters and every error leaves."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping
from functools import partial

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from endturn.core.concurrency import yield_to_loop
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import POLICIES
from endturn.dialects.errors import anthropic_error, openai_error
from endturn.http.admission import rate_headers
from endturn.http.context import RequestContext
from endturn.http.errors import ClientGoneError, HttpError
from endturn.http.load_report import FORMAT_HEADER, LoadReports
from endturn.http.pages import is_public
from endturn.http.state import ServerState

log = logging.getLogger(__name__)
request_log = logging.getLogger("endturn.requests")

PROBES = ("/health", "/ready", "/ping")
_MONITORING = (*PROBES, "/health_generate", "/load", "/metrics")
_ON_UNSUPPORTED = b"x-endturn-on-unsupported"
_INDEX = re.compile(r"\[\d+\]")
_MAX_LOGGED_NAMES = 1024


class RequestMiddleware:
    """Checks a request's key, turns exceptions into error replies, and logs the outcome."""

    def __init__(self, app: ASGIApp, state: ServerState, posts: Mapping[str, ASGIApp]) -> None:
        """`posts` are the routes that are called directly, to save the router's work."""
        self._posts = posts
        self._app = app
        self._state = state
        self._load_reports = LoadReports(state.metrics)
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._state
        scope["path"] = scope["path"].rstrip("/") or "/"
        root = scope["root_path"]
        path = scope["path"][len(root) :] if scope["path"].startswith(f"{root}/") else scope["path"]
        context = scope["endturn.context"] = RequestContext(
            scope, send, state.settings.on_unsupported
        )
        context.queue_time.collect()
        if state.tracer and path not in _MONITORING:
            state.tracer.start(context)
        try:
            self._check_caller(context, path, scope)
            await self._run(context, path, scope, receive)
        except Exception as error:
            context.error = context.objections.rename_param(_as_request_error(error, context))
            # The traceback's frames hold the body and the context, in a cycle that would linger.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            await _send_error(context, context.error, path, scope, receive)
        except asyncio.CancelledError:  # This is how a cancelled batch ends its lines.
            context.error = HttpError(499, "cancelled", "The request was cancelled.")
            raise
        else:
            context.error = None  # An interruption may have come too late to matter.
        finally:
            if context.span:
                context.span.end(context, scope["method"], self._route_of(scope, path))
        del scope["endturn.context"]  # The context refers to the scope, which makes a cycle.
        duration = time.perf_counter() - context.started
        await yield_to_loop()
        self._record(context, scope, path, duration)

    def _check_caller(self, context: RequestContext, path: str, scope: Scope) -> None:
        if path in PROBES or (scope["method"] == "GET" and is_public(path, context.headers)):
            return
        self._state.access.check_origin(context.headers)
        if context.is_batched:  # Its key was checked when the batch was made.
            owner = self._state.access.owner_of(scope["endturn.owner"])
        else:
            owner = self._state.access.check_key(context.headers)
        context.owner, context.key_name = owner.id, owner.name
        context.cache_scope = owner.cache_scope
        if owner.limits:
            context.allowed_models = owner.limits.models
            context.account = self._state.accounts.of(owner)
        if context.account:
            is_anthropic = path.startswith("/v1/messages")
            headers = partial(rate_headers, context.account, is_anthropic=is_anthropic)
            context.late_headers.append(headers)
        if path not in _MONITORING:
            self._state.check_ready()
        if policy := context.headers.get(_ON_UNSUPPORTED, b"").decode("latin-1").lower():
            if policy not in POLICIES:
                raise RequestError("X-Endturn-On-Unsupported", "must be 'auto', 'error' or 'warn'.")
            context.objections.policy = policy
        if context.headers.get(FORMAT_HEADER):
            self._load_reports.add_to(context)

    async def _run(
        self, context: RequestContext, path: str, scope: Scope, receive: Receive
    ) -> None:
        app = self._posts.get(path, self._app) if scope["method"] == "POST" else self._app
        async with context.deadline:
            context.interruptible = True
            self._state.contexts.add(context)
            try:
                await app(scope, receive, context.send)
            finally:
                context.interruptible = False
                self._state.contexts.discard(context)

    def _route_of(self, scope: Scope, path: str) -> str:
        return path if path in self._posts else getattr(scope.get("route"), "path", "other")

    def _record(self, context: RequestContext, scope: Scope, path: str, duration: float) -> None:
        """Count the request in the metrics, and log it as one line of JSON."""
        if path in _MONITORING and not context.error:
            return
        route = self._route_of(scope, path)
        self._state.metrics.record(context, route, duration)
        if not context.is_batched and path not in _MONITORING:
            self._state.metrics.record_traffic(context, route, scope["method"], duration)
        ignored = self._worth_logging(context)
        failed = context.error and context.error.status >= 500
        level = logging.ERROR if failed else logging.WARNING if ignored else logging.INFO
        if not request_log.isEnabledFor(level):
            return
        model = context.model.name if context.model and self._state.metrics.names_models else None
        usage, error, first_token = context.usage, context.error, context.first_token_after
        queued = context.queue_time.longest
        fields = {
            "time": round(time.time(), 3),
            "level": logging.getLevelName(level).lower(),
            "request_id": context.id,
            "trace_id": context.trace and context.trace.trace_id,
            "method": scope["method"],
            "path": shorten(path),
            "model": model,
            "key": context.key_name,
            "status": context.status,
            "duration_s": round(duration, 4),
            "load_wait_s": round(context.load_wait, 4) or None,
            "queue_s": queued and round(queued, 4),
            "first_token_s": first_token and round(first_token, 4),
            "prompt_tokens": usage and usage.prompt_tokens,
            "cached_tokens": usage and usage.cached_tokens,
            "completion_tokens": usage and usage.completion_tokens,
            "audio_seconds": round(usage.audio_seconds, 2) or None if usage else None,
            "rank": usage and usage.rank,
            "finish_reasons": sorted(set(context.finish_reasons)) or None,
            "corrected_calls": context.corrected_calls or None,
            "invalid_calls": context.invalid_calls or None,
            "error": error and error.code,  # The message is left out, since it may quote a prompt.
            "param": error and error.param,
            "ignored": ignored or None,
        }
        # JSON's escapes keep a caller's text from forging a line.
        line = to_json({k: v for k, v in fields.items() if v is not None}, ensure_ascii=True)
        # Unlike `log`, this does not search the stack for a caller that is always this line.
        name = request_log.name
        request_log.handle(
            request_log.makeRecord(name, level, __file__, 0, line.decode(), (), None)
        )

    def _worth_logging(self, context: RequestContext) -> list[str]:
        """Pick the ignored fields to log. Under "auto" that is only new ones, as agents repeat."""
        ignored = context.ignored
        if not ignored or context.objections.policy != "auto":
            return ignored
        new = []
        for name in ignored:
            kind = _INDEX.sub("[]", name)
            if kind not in self._logged and len(self._logged) < _MAX_LOGGED_NAMES:
                self._logged.add(kind)
                new.append(name)
        return new


def _as_request_error(error: Exception, context: RequestContext) -> RequestError:
    if isinstance(error, TimeoutError) and context.error:
        return context.error
    if isinstance(error, RequestError):
        return error
    log.error("Request %s hit a bug.", context.id, exc_info=error)
    return HttpError(500, "internal_error", f"The server failed. Its log has request {context.id}.")


async def _send_error(
    context: RequestContext, error: RequestError, path: str, scope: Scope, receive: Receive
) -> None:
    if isinstance(error, ClientGoneError):
        context.status = context.status or error.status
    elif context.error_event:
        await context.send({"type": "http.response.body", "body": context.error_event(error)})
    elif context.status is None:
        shape = anthropic_error if path.startswith("/v1/messages") else openai_error
        response = Response(to_json(shape(error)), error.status, media_type="application/json")
        if error.status in (429, 503):
            response.headers["retry-after"] = str(error.retry_after)
        if error.status == 503:
            # A router reads no bodies, and needs the cause to tell whether it may try elsewhere.
            response.headers["x-endturn-error-code"] = error.code
        if error.status == 401:
            response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, context.send)
