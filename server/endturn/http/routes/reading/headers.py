"""The headers and fields with which vLLM's routers steer a request."""

from dataclasses import replace

from endturn.backends.base import Backend
from endturn.dialects.base import GenerationBody
from endturn.errors import RequestError, shorten
from endturn.http.context import RequestContext
from endturn.request import Request, Routing

_PRIORITY, _RANK = "X-Vllm-Priority", "X-Data-Parallel-Rank"
_MAX_ID_LENGTH = 1024


def routed(
    request: Request, body: GenerationBody, context: RequestContext, backend: Backend
) -> Request:
    """As in vLLM, a header outranks the body, since a proxy adds it."""
    headers = context.headers

    def text(name: bytes) -> str:
        return headers.get(name, b"")[:_MAX_ID_LENGTH].decode("latin-1")

    if priority := text(b"x-vllm-priority"):
        if "priority" in backend.supported:
            update = {"priority": _number(_PRIORITY, priority)}
            request = replace(request, params=request.params.model_copy(update=update))
        else:
            context.objections.ignore(_PRIORITY)
    rank = text(b"x-data-parallel-rank")
    request_id = text(b"x-request-id") or body.request_id
    routing = Routing(
        request_id and body.ID_PREFIX + request_id,
        body.session_id or text(b"x-session-id") or None,
        _number(_RANK, rank) if rank else None,
        {name: value for name in ("traceparent", "tracestate") if (value := text(name.encode()))},
        context.cache_scope,
    )
    return replace(request, routing=routing)


def _number(header: str, text: str) -> int:
    digits = text.removeprefix("-")
    if not (digits.isascii() and digits.isdecimal() and -(2**31) <= int(text) < 2**31):
        raise RequestError(header, f"must be a whole number of 32 bits, not '{shorten(text)}'.")
    return int(text)
