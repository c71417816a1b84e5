"""Give the sequences of a large request to the engine a few at a time.

An engine serves its queue in order. If one line of a batch queued 500 sequences at once, every
other caller would wait for all of them.
"""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from endturn.core.concurrency import cancel_all
from endturn.engines.base import DeltaStream, Encoded, EngineRequest, PoolingEngine
from endturn.engines.mailbox import Mailbox


class Starter(Protocol):
    """An engine, or a wrapper that starts sequences on one."""

    async def start(self, sequence: EngineRequest) -> DeltaStream: ...


class _Pace(NamedTuple):
    limit: int
    slots: asyncio.Semaphore


_pace: ContextVar[_Pace | None] = ContextVar("pace", default=None)


@contextmanager
def at_most(sequences: int) -> Iterator[None]:
    """Limit how many sequences the request inside the block has in a local engine at once.

    The engine's refusals then come from the streams, so the reply must not be a streamed one.
    """
    token = _pace.set(_Pace(sequences, asyncio.Semaphore(sequences)))
    try:
        yield
    finally:
        _pace.reset(token)


def current_slots() -> asyncio.Semaphore | None:
    """Return the semaphore that holds the current request to its limit, if it has one."""
    return pace.slots if (pace := _pace.get()) else None


def paced(engine: Starter) -> Starter:
    """Return the engine itself, unless the current request has a limit."""
    return _PacedEngine(engine, pace.slots) if (pace := _pace.get()) else engine


async def pool_paced(engine: PoolingEngine, inputs: list[Encoded]) -> list[list[float]]:
    """Pool the inputs, within the current request's limit if it has one."""
    if not (pace := _pace.get()):
        return await engine.pool(inputs)
    outputs = []
    for first in range(0, len(inputs), pace.limit):
        outputs += await engine.pool(inputs[first : first + pace.limit])
    return outputs


@dataclass(frozen=True, slots=True)
class _PacedEngine:
    engine: Starter
    slots: asyncio.Semaphore

    async def start(self, sequence: EngineRequest) -> DeltaStream:
        return _PacedStream(self, sequence)


class _PacedStream(Mailbox):
    """A sequence that waits for a free slot, and keeps it until the stream is closed."""

    def __init__(self, owner: _PacedEngine, sequence: EngineRequest) -> None:
        super().__init__()
        self._task = asyncio.create_task(self._run(owner, sequence))

    async def aclose(self) -> None:
        await super().aclose()
        await cancel_all([self._task])

    async def _run(self, owner: _PacedEngine, sequence: EngineRequest) -> None:
        try:
            async with owner.slots, aclosing(await owner.engine.start(sequence)) as stream:
                # `put` is replaced when a listener attaches, so it is looked up each time.
                stream.listen(lambda output: self.put(output))
                await asyncio.Event().wait()
        except Exception as error:
            self.put(error)
