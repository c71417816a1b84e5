"""What stands in for a model's backend while the model is not loaded."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from endturn.backends.base import Backend
from endturn.engines.handlers import Call, Route, Send


@dataclass(slots=True)
class _NoEngine:
    """An engine that is not running, and so can neither die nor stall."""

    name: str

    def check_health(self) -> None:
        pass

    def progress(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


class UnloadedBackend(Backend):
    """Describes a model, and has none of the protocols that run a request."""

    def __init__(self, engine: str) -> None:
        self.engine = _NoEngine(engine)

    @classmethod
    def like(cls, backend: Backend) -> Self:
        """Copy what the server knows of a backend, and keep no reference to its engine."""
        copy = cls(backend.engine.name)
        copy.task, copy.checkpoint = backend.task, backend.checkpoint
        copy.context_length, copy.max_sequences = backend.context_length, backend.max_sequences
        copy.supported, copy.defaults = backend.supported, backend.defaults
        copy.adapters, copy.takes_routing = backend.adapters, backend.takes_routing
        return copy


@dataclass(slots=True)
class UnloadedHandlers:
    """Describes the handlers of an engine that is not running."""

    name: str
    switches: Collection[str]

    async def fields(self, route: Route, given: Collection[str]) -> frozenset[str] | None:
        raise AssertionError("A request must wait until its model is loaded.")

    async def run(self, call: Call, send: Send) -> None:
        raise AssertionError("A request must wait until its model is loaded.")
