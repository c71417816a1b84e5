"""Keep a running engine's Prometheus series, which vLLM drops when another engine starts."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, Metric
from prometheus_client.registry import Collector


def check() -> None:
    if not isinstance(REGISTRY._collector_to_names, dict):
        raise TypeError("the registry does not list its collectors")


class _Earlier(Collector):
    def __init__(self, collectors: list[Collector]) -> None:
        self._collectors = collectors

    def describe(self) -> list[Metric]:
        return []  # With no names claimed here, the next engine can register the same ones.

    def collect(self) -> Iterator[Metric]:
        for collector in self._collectors:
            yield from collector.collect()


def keep_earlier_series() -> None:
    """Move vLLM's collectors into one of ours, which the next engine will not unregister."""
    earlier = [
        collector
        for collector in REGISTRY._collector_to_names
        if getattr(collector, "_name", "").startswith("vllm:")
    ]
    for collector in earlier:
        REGISTRY.unregister(collector)
    if earlier:
        REGISTRY.register(_Earlier(earlier))
