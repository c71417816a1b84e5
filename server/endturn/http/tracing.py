"""Export one OpenTelemetry span for each request. Only a server that traces imports this module.

A span holds numbers, names and ids. It holds no prompt, answer, key or error message.
"""

import base64
import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.re import parse_env_headers

from endturn import __version__
from endturn.core.errors import shorten
from endturn.core.params import GenerationParams
from endturn.core.request import Request
from endturn.http.context import RequestContext
from endturn.http.trace_context import Endpoint, TraceContext, otlp_variable

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2
_QUIET_SECONDS = 300
# The conventions name the first three operations, and let a system name its others.
_ROUTES_OF = {
    "chat": (
        *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/messages"),
        *("/v1/responses", "/v1/responses/compact"),
    ),
    "text_completion": ("/v1/completions",),
    "embeddings": ("/v1/embeddings", "/v2/embed"),
    "rerank": ("/v1/rerank", "/v2/rerank", "/rerank"),
    "score": ("/score", "/v1/score", "/generative_scoring"),
    "classify": ("/classify", "/v1/decisions"),
    "pooling": ("/pooling",),
    "transcription": ("/v1/audio/transcriptions",),
    "translation": ("/v1/audio/translations",),
}
OPERATIONS = {route: name for name, routes in _ROUTES_OF.items() for route in routes}
_PARAMS = (
    *("max_tokens", "temperature", "top_p", "top_k", "seed"),
    *("frequency_penalty", "presence_penalty"),
)


class Tracer:
    """Starts spans, which a thread sends in batches. A request never waits for the collector."""

    def __init__(self, url: str, protocol: str) -> None:
        endpoint = Endpoint.parse(url)
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers, sdk_log.propagate = [_SdkWarnings(endpoint)], False
        # This one would quote a caller's malformed `tracestate`.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        resource = Resource.create({SERVICE_VERSION: __version__})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "endturn"}))
        # The SDK's own exit handler would wait half a minute for a dead collector.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint, protocol)))
        self._tracer = self._provider.get_tracer("endturn", __version__)

    def start(self, context: RequestContext) -> None:
        """Give the request its span, which takes the caller's place as the parent of later ones."""
        headers = context.trace.headers if context.trace else {}
        parent = TraceContextTextMapPropagator().extract(headers, Context())
        span = self._tracer.start_span("request", parent, trace.SpanKind.SERVER)
        own = span.get_span_context()
        ids = f"{own.trace_id:032x}", f"{own.span_id:016x}", f"{own.trace_flags:02x}"
        context.trace = TraceContext(*ids, own.trace_state.to_header())
        context.span = RequestSpan(span) if span.is_recording() else None

    def close(self) -> None:
        """Send the spans that are left, and give up on a collector that does not take them soon."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("Tracing: the collector did not take the last spans in time.")


class RequestSpan:
    """One request's span, with the attributes of the GenAI and HTTP conventions."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._reply_model: str | None = None

    def describe(self, request: Request, params: GenerationParams, id: str, model: str) -> None:
        """Record a request to generate and its reply. `params` have the defaults filled in."""
        self._set("gen_ai.request.", {name: getattr(params, name) for name in _PARAMS})
        count = params.n if params.n != 1 else None
        self._set("gen_ai.request.", {"choice.count": count, "stream": request.stream or None})
        self._set("gen_ai.request.", {"n": params.n})  # vLLM's name.
        self._set("gen_ai.output.", {"type": request.response_format and "json"})
        self._set("gen_ai.response.", {"id": id})
        self._reply_model = model

    def end(self, context: RequestContext, method: str, route: str) -> None:
        """Record the outcome. `route` is the route's template, or "other" if there is none."""
        span, error = self._span, context.error
        http = {"request.method": method, "response.status_code": context.status}
        self._set("http.", http | {"route": None if route == "other" else route})
        own = {"request_id": context.id, "key": context.key_name}
        self._set("endturn.", own | {"batch": context.is_batched or None})
        operation = method == "POST" and OPERATIONS.get(context.invoked_route or route)
        if operation:
            # The name is the server's own for the model, since a caller's text has no bound.
            span.update_name(f"{operation} {context.model.name}" if context.model else operation)
            self._set("gen_ai.", {"operation.name": operation, "provider.name": "endturn"})
            self._describe_work(context)
        else:
            span.update_name(method if route == "other" else f"{method} {route}")
        # To the HTTP conventions a 4xx is no error of the server's, but it fails an operation.
        if error and (operation or error.status >= 500):
            span.set_attribute("error.type", error.code)
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def _describe_work(self, context: RequestContext) -> None:
        model = context.requested_model or (context.model and context.model.name)
        self._set("gen_ai.request.", {"model": model and shorten(model, 256), "id": context.id})
        self._set("gen_ai.response.", {"finish_reasons": context.finish_reasons or None})
        if usage := context.usage:
            answered_by = self._reply_model or (context.model and context.model.name)
            self._set("gen_ai.response.", {"model": answered_by})
            counts = {
                "input_tokens": usage.prompt_tokens,
                "output_tokens": usage.completion_tokens,
                "cache_read.input_tokens": usage.cached_tokens,
                "cache_write.input_tokens": usage.cache_write_tokens or None,
                "reasoning.output_tokens": usage.reasoning_tokens or None,
                # Dashboards that were made for vLLM read these two, and the latencies.
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
            }
            self._set("gen_ai.usage.", counts)
        if context.error_event:  # Only a stream has one.
            self._set("gen_ai.response.", {"time_to_first_chunk": context.first_token_after})
        self._set("gen_ai.latency.", _latencies(context))
        self._set("endturn.", {"load_wait": context.load_wait or None})

    def _set(self, prefix: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            # OTLP has no integer of over 64 bits, and a caller's seed or limit may be one.
            if value is not None and (not isinstance(value, int) or abs(value) < 2**63):
                self._span.set_attribute(prefix + name, value)


def _latencies(context: RequestContext) -> dict[str, float | None]:
    """Return the request's times in seconds, under vLLM's names."""
    queue, first, last = context.queue_time, context.first_token_after, context.last_token_after
    times = {
        "e2e": time.perf_counter() - context.started,
        "time_in_queue": queue.longest,
        "time_to_first_token": first,
    }
    if first and last and queue.first_run_at:
        began = min(queue.first_run_at - context.started, first)
        times["time_in_model_prefill"] = first - began
        times["time_in_model_decode"] = last - first
        times["time_in_model_inference"] = last - began
    return times


def _exporter(endpoint: Endpoint, protocol: str) -> SpanExporter:
    """Return the exporter. The SDK logs its URL, so the URL's login goes into a header."""
    headers = dict(parse_env_headers(otlp_variable("HEADERS"), liberal=True))
    if endpoint.login:
        user, _, password = unquote(endpoint.login).partition(":")
        login = base64.b64encode(f"{user}:{password}".encode()).decode()
        headers["authorization"] = f"Basic {login}"
    if protocol != "grpc":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint.address + endpoint.query, headers=headers)
    # Our child processes all run a new program, for which gRPC's fork handlers only print noise.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    # As in vLLM, an address with no scheme gets no TLS.
    is_secure = endpoint.address.startswith("https://") or otlp_variable("INSECURE") == "false"
    return grpc.OTLPSpanExporter(endpoint.address, insecure=not is_secure, headers=headers)


class _SdkWarnings(logging.Handler):
    """Passes the SDK's warnings to our log, without secrets, and few of them."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(logging.WARNING)
        self._query = endpoint.query
        self._quiet_until: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if now < self._quiet_until.get(record.name, 0):
            return
        self._quiet_until[record.name] = now + _QUIET_SECONDS
        text = record.getMessage().replace(self._query, "")
        if record.name == "opentelemetry.util.re":  # It quotes the header, which may be a key.
            text = "OTEL_EXPORTER_OTLP_HEADERS has an entry that is not NAME=VALUE."
        log.warning("Tracing: %s", " ".join(text.split()))
