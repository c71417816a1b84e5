"""The limit on what a grammar may cost at each token, since the whole batch waits for it.

A sequence earns its allowance with each token, and may save some. What it spends beyond that comes
from a reserve that all sequences of the same grammar share, and that time refills. They all end
while it is empty, so asking again or for many choices buys no more.
"""
# MERGED: Give freed memory back to the system.

import ctypes
import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cachetools import LRUCache, cached

from endturn.core.errors import RequestError

# These three are in tokens' allowances.
_FIRST_SAVINGS, _MOST_SAVINGS, _RESERVE = 10, 50, 50
_REFILL_PER_SECOND = 0.1


def default_ms_per_token(vocab_size: int) -> float:
    """A mask's cost grows with the vocabulary."""
    return max(10, vocab_size // 5000)


def too_slow(ms_per_token: float) -> str:
    return (
        f"it takes over {ms_per_token:g} ms a token (--max-grammar-ms-per-token), which would hold "
        "up other requests. Remove repeats inside repeats, and other ways to read one text twice"
    )


def too_slow_error(ms_per_token: float) -> RequestError:
    reason = f"The constraint was given up: {too_slow(ms_per_token)}."
    return RequestError(None, reason, code="limit_exceeded")


class _Reserve:
    def __init__(self) -> None:
        self._repaid_at = 0.0

    def draw(self, seconds: float) -> None:
        self._repaid_at = max(self._repaid_at, time.monotonic()) + seconds / _REFILL_PER_SECOND

    def drawn(self) -> float:
        return (self._repaid_at - time.monotonic()) * _REFILL_PER_SECOND


@cached(LRUCache(1024), key=hash, lock=threading.Lock())
def _reserve_of(grammar: str) -> _Reserve:
    return _Reserve()


class Meter:
    """One sequence's account. It counts processor time, so a busy machine costs it nothing."""

    def __init__(self, grammar: str, ms_per_token: float) -> None:
        self._allowance = ms_per_token / 1000
        self._savings = _FIRST_SAVINGS * self._allowance
        self._reserve = _reserve_of(grammar)
        self._is_spent = False

    def is_spent(self) -> bool:
        self._is_spent |= self._reserve.drawn() > _RESERVE * self._allowance
        return self._is_spent

    def earn(self) -> None:
        self._savings = min(self._savings + self._allowance, _MOST_SAVINGS * self._allowance)

    @contextmanager
    def charging(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._savings -= time.thread_time() - started
        if self._savings < 0:
            self._reserve.draw(-self._savings)
            self._savings = 0


# Only glibc has it, and only glibc needs it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_grammars = itertools.count(1)
_GRAMMARS_PER_TRIM = 64


def trim_heap() -> None:
    """Each compiling thread has a heap, in which evicted grammars leave holes that glibc keeps."""
    if _malloc_trim and next(_grammars) % _GRAMMARS_PER_TRIM == 0:
        _malloc_trim(0)
