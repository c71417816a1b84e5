"""Another server as an engine: what each wire format supplies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from endturn.core.chunk import Chunk, Usage
from endturn.core.objections import Objections
from endturn.core.request import Request
from endturn.upstreams.transport import Json, Upstream


class EventReader(Protocol):
    def feed(self, event: Json) -> list[Chunk]:
        """What the event adds to the choices. It also brings the usage up to date."""


class RemoteEngine(ABC):
    """One wire format. It takes whole requests, where a local engine takes token ids."""

    name: str
    params: frozenset[str]
    features: frozenset[str]
    """What it carries besides sampling parameters, messages and tools, by the chat API's names."""
    defaults: Mapping[str, Any] = {}
    takes_prompts = True
    """Whether it continues a plain prompt, as well as a chat."""

    def __init__(self, upstream: Upstream, model: str) -> None:
        self.upstream = upstream
        self.model = model

    @abstractmethod
    def write(self, request: Request, objections: Objections) -> tuple[str, Json]:
        """The route and the body for a request that has only our `params` and `features`."""

    @abstractmethod
    def reader(self, request: Request, usage: Usage) -> EventReader: ...

    def check_health(self) -> None:  # noqa: B027
        """An upstream that is down fails requests, and restarting this server would not help."""

    def progress(self) -> int | None:
        return None  # A stalled request has its own timeout.

    async def aclose(self) -> None:
        await self.upstream.aclose()
