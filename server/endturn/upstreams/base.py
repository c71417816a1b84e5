"""What each remote engine implements, and what they share to write a request."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from typing import Any, Protocol

from endturn.core.chunk import Chunk, Usage
from endturn.core.objections import Objections
from endturn.core.params import is_empty
from endturn.core.request import Request
from endturn.upstreams.transport import Json, Upstream

# The hints that a paid service acts on, and that are therefore reported if they are not forwarded.
_ACTED_ON = frozenset(
    {
        *("user", "safety_identifier", "metadata", "service_tier", "speed"),
        *("verbosity", "prediction", "detail", "description", "cache_control"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "prompt_cache_breakpoint",
    }
)
_SAME_AS = {
    "text.verbosity": "verbosity",
    "text.format.name": "format.name",
    "text.format.description": "format.description",
    "response_format.json_schema.name": "format.name",
    "response_format.json_schema.description": "format.description",
}


class EventReader(Protocol):
    def feed(self, event: Json) -> list[Chunk]:
        """Return what the event adds to the choices, and update the usage."""


class RemoteEngine(ABC):
    """Speaks one API to an upstream. It takes whole requests, where a local engine takes ids."""

    name: str
    params: frozenset[str]
    features: frozenset[str]
    """The chat API's fields that it forwards, besides sampling parameters, messages and tools."""
    defaults: Mapping[str, Any] = {}
    takes_prompts = True
    """Whether it continues a plain prompt, as well as a chat."""
    takes_any_role = True
    """Whether a message may have a role besides OpenAI's five."""

    def __init__(self, upstream: Upstream, model: str) -> None:
        self.upstream = upstream
        self.model = model

    @abstractmethod
    def write(self, request: Request, objections: Objections) -> tuple[str, Json]:
        """Return the route and the body for a request that uses only `params` and `features`."""

    @abstractmethod
    def reader(self, request: Request, usage: Usage) -> EventReader: ...

    def check_health(self) -> None:  # noqa: B027
        """Do nothing. If the upstream is down, restarting this server would not help."""

    def progress(self) -> int | None:
        return None  # A stalled request has its own timeout.

    async def aclose(self) -> None:
        await self.upstream.aclose()


class Hints:
    """A request's hints: fields such as `user` that change nothing on a local engine.

    A remote engine takes the hints that it forwards, and reports the rest as ignored.
    """

    def __init__(self, objections: Objections, *, forwards: bool = True) -> None:
        self._objections = objections
        self._forwards = forwards
        self._left = {
            _SAME_AS.get(path) or path.replace(".image_url.", "."): (path, value)
            for path, value in objections.hints.items()
        }

    def peek(self, name: str) -> Any:
        return self._left.get(name, ("", None))[1]

    def take(self, name: str, among: Container[Any] | None = None) -> Any:
        """Remove and return a hint. Return None if it is absent, or not `among` these values."""
        value = self.peek(name)
        if value is None or not self._forwards or (among is not None and value not in among):
            return None
        del self._left[name]
        return value

    def report_unused(self) -> None:
        for path, _ in self._left.values():
            if path.rpartition(".")[2] in _ACTED_ON:
                self._objections.ignore(path)


def without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if not is_empty(value)}
