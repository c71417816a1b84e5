"""Concurrent work that takes turns, and never outlives its caller."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


def yield_to_loop() -> Awaitable[None]:
    """Let the other ready tasks run. Open streams get their tokens out, and a burst of requests
    goes through each stage together, while that stage's code is in the processor's cache.
    """
    return asyncio.sleep(0)


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """`asyncio.to_thread` for work that calls `stop_if_abandoned` as it goes."""
    abandoned = threading.Event()

    def run() -> T:
        _abandoned.set(abandoned)
        return work(*arguments)

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def stop_if_abandoned() -> None:
    """Raises in a thread whose caller has been cancelled."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise asyncio.CancelledError


async def gather(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """`asyncio.gather` that leaves nothing running, and raises a plain error, not a group."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: list[asyncio.Task[T]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
