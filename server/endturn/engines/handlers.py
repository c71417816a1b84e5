"""The interface to an engine's own HTTP handlers, which serve the routes that endturn borrows."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from endturn.core.chunk import Usage
from endturn.core.errors import RequestError
from endturn.core.metering import Meter
from endturn.core.request import Task

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

DEV_MODE = "VLLM_SERVER_DEV_MODE=1"


class Route(NamedTuple):
    """A route that the engine's own handler serves."""

    method: str
    path: str
    task: Task | None = None
    """What the model must be able to do. A route without a task controls or describes an engine."""
    switches: tuple[str, ...] = ()
    """The flags and variables that must all be set."""
    is_for_operators: bool = False
    pauses: bool = False
    """Whether the engine takes no requests once the call has begun, and perhaps after it."""
    resumes: bool = False
    clears_cache: bool = False


class HandlerSettings(NamedTuple):
    """The options of ours that the handlers apply."""

    name: str
    chat_template: str | None
    content_format: str
    template_defaults: dict[str, Any]
    trusts_mm_kwargs: bool
    has_tokenizer_info: bool


@dataclass(slots=True)
class Call:
    """One checked request for a handler. The handler's work is counted in `usage` as it goes."""

    route: Route
    query: bytes
    body: bytes
    content_type: str
    name: str
    """The model's name for the reply."""
    adapter: str | None = None
    cache_scope: str = ""
    slots: asyncio.Semaphore | None = None
    """Each sequence holds one of these while it is in the engine."""
    vector_bytes_left: int = 0
    """How many more bytes of vectors the engine may return. A reply can have one for each token."""
    meter: Meter | None = None
    """Counts each sequence's prompt against the key's rate before the engine gets it."""
    usage: Usage = field(default_factory=Usage)
    refusal: RequestError | None = None
    """Why one of its sequences was refused. A handler might report that as its own failure."""


class Handlers(Protocol):
    name: str
    """The value that a body's `model` must have."""
    switches: Collection[str]
    """Those of the routes' switches that are set."""

    async def fields(self, route: Route, given: Collection[str]) -> frozenset[str] | None:
        """Return the fields that a body with the `given` ones may have, or None if not declared."""

    async def run(self, call: Call, send: Send) -> None:
        """Send a reply as ASGI messages, or raise a refusal. Cancelling this aborts the work."""


@runtime_checkable
class LendsHandlers(Protocol):
    """An engine that decides its model's tasks, and has handlers of its own for them."""

    tasks: tuple[Task, ...]
    """What the model can do, with its main task first."""

    def handlers(self, settings: HandlerSettings) -> Handlers:
        """Return the handlers. They cost nothing until their first use."""
