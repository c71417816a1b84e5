"""Give each engine its own Prometheus series. vLLM assumes that a process has one engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

from prometheus_client import REGISTRY, Metric
from prometheus_client.registry import Collector
from vllm.v1.metrics import prometheus


def check() -> None:
    if prometheus.REGISTRY is not REGISTRY:
        raise TypeError("vLLM's series are in another registry")


class _Engines(Collector):
    """The series of every open engine. While two engines have one name, the older one's show."""

    def __init__(self) -> None:
        self.collectors: dict[object, list[Collector]] = {}

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        seen: set[object] = set()
        for collectors in list(self.collectors.values()):
            for family in (family for each in collectors for family in each.collect()):
                samples = {(s.name, frozenset(s.labels.items())): s for s in family.samples}
                family.samples = [sample for key, sample in samples.items() if key not in seen]
                seen.update(samples)
                yield family


_ENGINES = _Engines()
REGISTRY.register(_ENGINES)


@contextmanager
def own_series() -> Iterator[Callable[[], object]]:
    """Take the collectors of the engine that the block starts, and yield what removes them.

    The block cannot unregister vLLM's other collectors, as a starting engine tries to.
    """
    thread, key = threading.current_thread(), object()
    taken: list[Collector] = []

    def diverted(usual: Callable[[Collector], None], ours: Callable[[Collector], None]) -> object:
        def call(collector: Collector) -> None:
            is_vllms = getattr(collector, "_name", "").startswith("vllm:")
            (ours if is_vllms and threading.current_thread() is thread else usual)(collector)

        return call

    with (
        patch.object(REGISTRY, "register", diverted(REGISTRY.register, taken.append)),
        patch.object(REGISTRY, "unregister", diverted(REGISTRY.unregister, lambda _: None)),
    ):
        yield lambda: _ENGINES.collectors.pop(key, None)
    _ENGINES.collectors[key] = taken
