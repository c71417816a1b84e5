"""Our Prometheus series. Their number is bounded, whatever callers send."""

import os
import re

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector

from endturn.http.context import RequestContext
from endturn.http.errors import ClientGoneError
from endturn.params import ABOUT, ALIASES

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FIELDS = {
    *("chat_template_kwargs", "messages", "reasoning_effort", "response_format", "store"),
    *("stream_options", "tool_choice", "tools"),
}
# So that an operator sees what a new client sends, this many unknown fields get their own label.
_MAX_UNKNOWN_FIELDS = 32
_PLAIN_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
_PARAMETER_CODES = ("unsupported_parameter", "unknown_parameter")


class Metrics:
    def __init__(self) -> None:
        self._unknown_fields: set[str] = set()
        registry = self._registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"endturn_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"endturn_{name}_seconds", meaning, buckets=_SECONDS, registry=registry
            )

        self.running = Gauge(
            "endturn_requests_running",
            "Requests admitted and not yet finished.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.inter_token = seconds("inter_token", "The mean time between one choice's tokens.")
        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._duration = seconds("request_duration", "From arrival to the end of a generation.")
        self._requests = counter("requests", "Requests, by route and status.", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, counted once a prompt.")
        self._generated_tokens = counter("generated_tokens", "Generated tokens.")
        self._finishes = counter("finish_reasons", "Finished choices.", "reason")
        self._dropped = counter("requests_dropped", "Requests whose client left or was dropped.")
        self._refused = counter("requests_refused", "Requests refused with a 4xx.", "code")
        self._failed = counter("requests_failed", "Requests that the server failed.", "code")
        self._refused_params = counter("parameters_refused", "Parameters refused.", "parameter")
        self._ignored_params = counter("parameters_ignored", "Parameters ignored.", "parameter")

    def record(self, context: RequestContext, route: str, duration: float) -> None:
        self._requests.labels(route, context.status).inc()
        if context.usage:
            self._duration.observe(duration)
            self._prompt_tokens.inc(context.usage.prompt_tokens)
            self._generated_tokens.inc(context.usage.completion_tokens)
        if context.first_token_after is not None:
            self._first_token.observe(context.first_token_after)
        for reason in context.finish_reasons:
            self._finishes.labels(reason).inc()
        for name in context.ignored:
            learns = context.objections.policy == "auto"
            self._ignored_params.labels(self._label(name, learns=learns)).inc()

        error = context.error
        if isinstance(error, ClientGoneError):
            self._dropped.inc()
        elif error:
            (self._failed if error.status >= 500 else self._refused).labels(error.code).inc()
            if error.code in _PARAMETER_CODES:
                self._refused_params.labels(self._label(error.param or "", learns=False)).inc()

    def render(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # Every process of a group writes there.
            merged = CollectorRegistry()
            MultiProcessCollector(merged)  # type: ignore[no-untyped-call]
            return generate_latest(merged)
        # vLLM and the process collectors use the library's default registry.
        return generate_latest(self._registry) + generate_latest(REGISTRY)

    def _label(self, path: str, *, learns: bool) -> str:
        name = re.split(r"[.\[]", path, maxsplit=1)[0]
        name = ALIASES.get(name, name)
        if name in ABOUT or name in _FIELDS:
            return name
        unknown = self._unknown_fields
        if learns and len(unknown) < _MAX_UNKNOWN_FIELDS and _PLAIN_NAME.fullmatch(name):
            unknown.add(name)
        return name if name in unknown else "other"
