"""Concurrent work that takes turns, and never outlives its caller."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def take_turns() -> Awaitable[None]:
    """Let the other ready tasks run. Open streams get their tokens out, and a burst of requests
    goes through each stage together, while that stage's code is in the processor's cache.
    """
    return asyncio.sleep(0)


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
