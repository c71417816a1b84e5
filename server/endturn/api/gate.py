"""The one middleware. Every request enters here, and every failure leaves from here."""

import logging
import time
from collections.abc import Mapping

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from endturn.api.access import Access
from endturn.api.errors import ClientGoneError, HttpError, anthropic_error, openai_error
from endturn.api.service import Service
from endturn.api.visit import Visit
from endturn.errors import RequestError, shorten
from endturn.tasks import take_turns

log = logging.getLogger(__name__)
request_log = logging.getLogger("endturn.requests")

PROBES = ("/health", "/ready")
_MONITORING = (*PROBES, "/metrics")
_ON_UNSUPPORTED = b"x-endturn-on-unsupported"


class Gate:
    def __init__(self, app: ASGIApp, service: Service, posts: Mapping[str, ASGIApp]) -> None:
        """`posts` are served straight from here. The router would only find the same ones."""
        self._posts = posts
        self._app = app
        self._service = service
        self._access = Access(service.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        scope["path"] = scope["path"].rstrip("/") or "/"
        root = scope["root_path"]
        path = scope["path"][len(root) :] if scope["path"].startswith(f"{root}/") else scope["path"]
        visit = scope["endturn.visit"] = Visit(
            scope, send, strict=service.settings.on_unsupported == "error"
        )
        try:
            self._admit(visit, path)
            await self._run(visit, path, scope, receive)
        except Exception as error:
            visit.error = visit.objections.respell(_explain(error, visit))
            # Their frames hold the body and the visit, in a cycle that would linger.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            await _send_error(visit, visit.error, path, scope, receive)
        else:
            visit.error = None  # An interruption may have come too late to matter.
        del scope["endturn.visit"]  # It refers back to the scope, which would outlive the request.
        duration = time.perf_counter() - visit.started
        await take_turns()
        self._record(visit, scope, path, duration)

    def _admit(self, visit: Visit, path: str) -> None:
        if path in PROBES:
            return
        self._access.check_origin(visit.headers)
        self._access.check_key(visit.headers)
        if path not in _MONITORING:
            self._service.check_ready()
        if policy := visit.headers.get(_ON_UNSUPPORTED, b"").lower():
            if policy not in (b"error", b"warn"):
                raise RequestError("X-Endturn-On-Unsupported", "must be 'error' or 'warn'.")
            visit.objections.strict = policy == b"error"

    async def _run(self, visit: Visit, path: str, scope: Scope, receive: Receive) -> None:
        app = self._posts.get(path, self._app) if scope["method"] == "POST" else self._app
        async with visit.deadline:
            visit.interruptible = True
            self._service.visits.add(visit)
            try:
                await app(scope, receive, visit.send)
            finally:
                visit.interruptible = False
                self._service.visits.discard(visit)

    def _record(self, visit: Visit, scope: Scope, path: str, duration: float) -> None:
        if path in _MONITORING and not visit.error:
            return
        route = path if path in self._posts else getattr(scope.get("route"), "path", "other")
        self._service.metrics.record(visit, route, duration)
        failed = visit.error and visit.error.status >= 500
        level = logging.ERROR if failed else logging.WARNING if visit.ignored else logging.INFO
        if request_log.isEnabledFor(level):
            request_log.log(level, _log_line(visit, scope["method"], path, duration, level))


def _explain(error: Exception, visit: Visit) -> RequestError:
    if isinstance(error, TimeoutError) and visit.error:
        return visit.error
    if isinstance(error, RequestError):
        return error
    log.error("Request %s hit a bug.", visit.id, exc_info=error)
    return HttpError(500, "internal_error", f"The server failed. Its log has request {visit.id}.")


async def _send_error(
    visit: Visit, error: RequestError, path: str, scope: Scope, receive: Receive
) -> None:
    if isinstance(error, ClientGoneError):
        visit.status = visit.status or error.status
    elif visit.error_event:
        await visit.send({"type": "http.response.body", "body": visit.error_event(error)})
    elif visit.status is None:
        shape = anthropic_error if path.startswith("/v1/messages") else openai_error
        response = Response(to_json(shape(error)), error.status, media_type="application/json")
        if error.status in (429, 503):
            response.headers["retry-after"] = str(error.retry_after)
        if error.status == 401:
            response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, visit.send)


def _log_line(visit: Visit, method: str, path: str, duration: float, level: int) -> str:
    """JSON, so a caller's text stays text. Error messages may quote a prompt, so they stay out."""
    usage, error, first_token = visit.usage, visit.error, visit.first_token_after
    fields = {
        "time": round(time.time(), 3),
        "level": logging.getLevelName(level).lower(),
        "request_id": visit.id,
        "method": method,
        "path": shorten(path),
        "status": visit.status,
        "duration_s": round(duration, 4),
        "first_token_s": first_token and round(first_token, 4),
        "prompt_tokens": usage and usage.prompt_tokens,
        "completion_tokens": usage and usage.completion_tokens,
        "finish_reasons": sorted(set(visit.finish_reasons)) or None,
        "error": error and error.code,
        "param": error and error.param,
        "ignored": visit.ignored or None,
    }
    return to_json({k: v for k, v in fields.items() if v is not None}, ensure_ascii=True).decode()
