"""The `http_*` series, with the names, labels and buckets that vLLM's dashboards expect."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary

_FEW_BUCKETS = (0.1, 0.5, 1)
_MANY_BUCKETS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75),
    *(1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60),
)

Recorder = Callable[[float, int, int], None]
"""Records one request's seconds, its bytes and its reply's bytes."""


def traffic_series(registry: CollectorRegistry) -> Callable[[str, str, int], Recorder]:
    """Register the series, and return a lookup of the recorder for a route, method and status."""
    route, method = "handler", "method"
    requests = Counter("http_requests", "Requests.", (route, method, "status"), registry=registry)
    bytes_in, bytes_out = (
        Summary(
            f"http_{side}_size_bytes", f"A {side}'s Content-Length.", [route], registry=registry
        )
        for side in ("request", "response")
    )
    by_route, overall = (
        Histogram(name, "From arrival to the reply's end.", by, buckets=buckets, registry=registry)
        for name, by, buckets in (
            ("http_request_duration_seconds", (route, method), _FEW_BUCKETS),
            ("http_request_duration_highr_seconds", (), _MANY_BUCKETS),
        )
    )

    @cache
    def recorder(route: str, method: str, status: int) -> Recorder:
        count = requests.labels(route, method, f"{status // 100}xx")
        received, sent = bytes_in.labels(route), bytes_out.labels(route)
        duration = by_route.labels(route, method)

        def record(seconds: float, request_bytes: int, reply_bytes: int) -> None:
            count.inc()
            received.observe(request_bytes)
            sent.observe(reply_bytes)
            duration.observe(seconds)
            overall.observe(seconds)

        return record

    return recorder
