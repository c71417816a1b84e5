"""Take SIGHUP in this process, and spare the processes that it starts.

A child of a process that handles a signal would die by it, and engines may start at any time. So
the signal is blocked, which children inherit, in every thread but one that starts nothing.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def hold_hangups() -> None:
    """Keep SIGHUP waiting until `taking_hangups`. Call this before any thread has started."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A library's import may have started a thread.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


@contextmanager
def taking_hangups(callback: Callable[[], object]) -> Iterator[None]:
    """Call back in the main thread at each SIGHUP during the block, and for one that was held."""
    has_ended = threading.Event()

    def receive() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        has_ended.wait()

    signal.signal(signal.SIGHUP, lambda *_: callback())
    threading.Thread(target=receive, name="endturn-hangups", daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        has_ended.set()
