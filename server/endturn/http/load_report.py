"""Tell a load balancer how busy a model is, in the ORCA header that it asks for."""

import json
from collections.abc import Callable
from statistics import fmean

from cachetools.func import ttl_cache

from endturn.core.errors import RequestError
from endturn.http.context import RequestContext
from endturn.http.metrics import Metrics

FORMAT_HEADER = b"endpoint-load-metrics-format"
# Reading every series takes milliseconds, so the requests of this many seconds share one reading.
_FRESH_SECONDS = 0.25
_FIGURES: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "vllm:kv_cache_usage_perc": ("kv_cache_usage_perc", fmean),
    "vllm:num_requests_waiting": ("num_requests_waiting", sum),
    "endturn_requests_running": ("num_requests_running", sum),
}
"""For each gauge, its name in the report and how the values of several ranks are combined."""


class LoadReports:
    """Adds `endpoint-load-metrics` to the replies of the requests that ask for it."""

    def __init__(self, metrics: Metrics) -> None:
        self._gauges = ttl_cache(1, _FRESH_SECONDS)(lambda: metrics.samples(_FIGURES))

    def add_to(self, context: RequestContext) -> None:
        wanted = context.headers[FORMAT_HEADER].upper()
        if wanted not in (b"TEXT", b"JSON"):
            raise RequestError(FORMAT_HEADER.decode(), "must be 'TEXT' or 'JSON'.")
        if context.key_name:  # The load is other tenants' usage.
            context.objections.ignore(FORMAT_HEADER.decode())
        else:
            context.late_headers.append(lambda: self._headers(context, wanted))

    def _headers(self, context: RequestContext, wanted: bytes) -> list[tuple[bytes, bytes]]:
        if not context.model:
            return []
        figures = self._figures(context.model.name)
        if wanted == b"JSON":
            report = json.dumps({"named_metrics": figures})
        else:
            report = ", ".join(f"named_metrics.{name}={value}" for name, value in figures.items())
        return [(b"endpoint-load-metrics", b"%s %s" % (wanted, report.encode()))]

    def _figures(self, model: str) -> dict[str, float]:
        own = [each for each in self._gauges() if each.labels.get("model_name", model) == model]
        return {
            name: combine(values)
            for gauge, (name, combine) in _FIGURES.items()
            if (values := [each.value for each in own if each.name == gauge])
        }
