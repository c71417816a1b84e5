"""When requests are sent: all at once, at Poisson arrivals, or from a fixed number of clients."""

import asyncio
import itertools
import math
import random
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from time import perf_counter

Send = Callable[[float | None], Coroutine[None, None, bool]]
"""Makes one request, given the time when it was due, and tells whether it succeeded."""

_PAUSE_AFTER_FAILURE = 0.1


@dataclass(frozen=True, slots=True)
class Load:
    rate: float | None
    clients: int | None
    count: int | None
    seconds: float | None
    """How long requests are sent for, where there is no count."""
    limit: float | None
    """The seconds after which the run ends, open requests or not."""
    seed: int

    def __str__(self) -> str:
        if self.rate:
            return f"poisson {self.rate:g}/s"
        return f"concurrency {self.clients}" if self.clients else "all at once"


async def apply(load: Load, send: Send, start: float) -> None:
    turns = iter(range(load.count)) if load.count else itertools.count()
    end = start + (load.seconds or math.inf)
    async with asyncio.TaskGroup() as tasks:
        if load.rate:
            for _, due in zip(turns, _arrivals(load.rate, load.seed, start, end), strict=False):
                await asyncio.sleep(0)  # Open streams are read even while we are late.
                while (wait := due - perf_counter()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(wait)  # uvloop rounds to milliseconds, and may wake early.
                tasks.create_task(send(due))
        elif load.clients:
            for _ in range(load.clients):
                tasks.create_task(_client(send, turns, end))
        else:
            for _ in turns:
                tasks.create_task(send(None))


def _arrivals(rate: float, seed: int, due: float, end: float) -> Iterator[float]:
    rng = random.Random(seed)
    while due < end:
        yield due
        due += rng.expovariate(rate)


async def _client(send: Send, turns: Iterator[int], end: float) -> None:
    for _ in turns:
        succeeded = await send(None)
        if not succeeded and end < math.inf:  # Or a dead server is asked thousands of times.
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        if perf_counter() >= end:
            return
