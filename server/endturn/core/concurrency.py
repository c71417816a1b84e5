"""asyncio helpers for work that shares the event loop and never outlives its caller."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


def yield_to_loop() -> Awaitable[None]:
    """Let the other ready tasks run.

    Open streams can then send their tokens. A burst of requests also goes through each stage
    together, while that stage's code is in the CPU's cache.
    """
    return asyncio.sleep(0)


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but `work` can call `stop_if_abandoned` to be cancellable."""
    abandoned = threading.Event()

    def run() -> T:
        _abandoned.set(abandoned)
        return work(*arguments)

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def stop_if_abandoned() -> None:
    """Raise `CancelledError` if this thread's `in_thread` caller has been cancelled."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise asyncio.CancelledError


async def gather(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but cancel the rest when one fails. The error is not a group."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: list[asyncio.Task[T]]) -> None:
    """Cancel the tasks and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
