"""Run the blocking parts of an engine's start and close while the event loop goes on serving."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSE_SECONDS = 30
_CANCEL_SECONDS = 5
# Steps take turns, since loaders change what the whole process shares: its imports, its
# environment and torch's defaults. vLLM also sizes its cache by watching free memory.
_STARTING = threading.Lock()
_may_block = ContextVar("may_block", default=False)
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


@contextmanager
def blocking_starts() -> Iterator[None]:
    """Run the block's start steps on the calling thread, where Ctrl-C interrupts them at once.

    This is for a process that serves nothing yet.
    """
    token = _may_block.set(True)
    try:
        yield
    finally:
        _may_block.reset(token)


async def start_step(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Run one blocking step of a start, in a thread of its own.

    If the caller is cancelled, `undo` gets the step's result. The caller waits a few seconds for
    that. A step that takes longer, such as a download, is undone whenever it ends.
    """
    if _may_block.get():
        with _deaf_to_hangup():
            return work()
    cancelled = threading.Event()

    def run() -> T:
        _cancelled.set(cancelled)
        with _STARTING, _deaf_to_hangup():
            if cancelled.is_set():
                raise RuntimeError("the start was cancelled")
            return work()

    def finish() -> None:
        result = step.result()
        if undo:
            undo(result)

    step = _in_new_thread(run, "endturn-start")
    try:
        return await asyncio.wrap_future(step)
    except asyncio.CancelledError:
        cancelled.set()
        with suppress(Exception):
            undoing = asyncio.wrap_future(_in_new_thread(finish, "endturn-undo"))
            await asyncio.wait_for(undoing, _CANCEL_SECONDS)
        raise


def cancellation() -> threading.Event | None:
    """Return what is set if this step's caller is cancelled, or None if the step blocks it."""
    return _cancelled.get()


def is_starting() -> bool:
    """Whether a step is still running. Python cannot end its interpreter safely under one."""
    return _STARTING.locked()


async def close_step(work: Callable[[], None]) -> None:
    """Run a blocking close in a thread of its own, and stop waiting for one that is stuck."""
    try:
        closing = asyncio.wrap_future(_in_new_thread(work, "endturn-close"))
        await asyncio.wait_for(closing, _CLOSE_SECONDS)
    except TimeoutError:
        log.warning("An engine has not stopped in %d s, and keeps its memory.", _CLOSE_SECONDS)


def _in_new_thread(work: Callable[[], T], name: str) -> Future[T]:
    """Unlike a pool's thread, this one holds up no request, and frees its OpenMP threads."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # A plugin's `sys.exit` must not end the server.
            future.set_exception(RuntimeError(repr(error)))

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


@contextmanager
def _deaf_to_hangup() -> Iterator[None]:
    """Block SIGHUP for the processes that this thread starts, since it only asks for a reload."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
