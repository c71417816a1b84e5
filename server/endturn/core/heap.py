"""Return a closed model's memory to the system, with few full passes of the garbage collector.

A full pass holds up every thread while it scans the libraries' objects. So those are frozen, which
hides them from the collector, and are thawed only to free a model that was frozen with them.
"""

import asyncio
import ctypes
import gc
import math
import sys
import threading
import time

# By then, whoever closed a model has let go of it.
_DELAY_SECONDS = 1
# This many new modules mean that an engine's libraries were imported after the last freeze.
_MANY_MODULES = 200
# Only glibc has this function, and only glibc needs it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim() -> None:
    """Return the heap's free pages to the system."""
    if _malloc_trim:
        _malloc_trim(0)


class _Heap:
    """The collector's state, of which a process has one. Times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self._frozen_at = -math.inf
        self._modules = math.inf
        self._oldest_garbage = math.inf

    def freeze(self) -> None:
        """Collect, and hide what is left from later collections."""
        gc.collect()
        gc.freeze()
        self._frozen_at, self._modules = time.monotonic(), len(sys.modules)

    def unfreeze(self) -> None:
        gc.unfreeze()
        self._frozen_at, self._modules = -math.inf, math.inf

    def collect(self, born_at: float) -> None:
        """Free the garbage of a model that began to load at this time."""
        if born_at <= self._frozen_at or len(sys.modules) > self._modules + _MANY_MODULES:
            gc.unfreeze()
            self.freeze()
        else:
            gc.collect()
        trim()

    def collect_soon(self, born_at: float) -> None:
        """Like `collect`, for a model that its caller still refers to."""
        self._oldest_garbage = min(self._oldest_garbage, born_at)
        thread = threading.Thread(target=self.catch_up, name="endturn-collect")
        asyncio.get_running_loop().call_later(_DELAY_SECONDS, thread.start)

    def catch_up(self) -> None:
        """Do now what `collect_soon` has put off."""
        born_at, self._oldest_garbage = self._oldest_garbage, math.inf
        if born_at < math.inf:
            self.collect(born_at)


HEAP = _Heap()
