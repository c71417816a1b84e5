"""Limit the time and memory that grammars cost an engine.

The whole batch waits for each token's mask. So a sequence earns an allowance of time with each
token, and may save some of it. Time beyond that comes from a reserve, which all sequences with the
same grammar share and which refills slowly. All of those sequences end while the reserve is empty,
so retrying or asking for many choices gains no more time.
"""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cachetools import LRUCache, cached

from endturn.core.errors import RequestError
from endturn.core.heap import trim

# The unit of these three is one token's allowance.
_INITIAL_SAVINGS, _MAX_SAVINGS, _RESERVE = 10, 50, 50
_REFILL_PER_SECOND = 0.1

_GRAMMARS_PER_TRIM = 64
_grammars = itertools.count(1)


class CostMeter:
    """Tracks one sequence's allowance. It counts processor time, so other load does not matter."""

    def __init__(self, grammar: str, ms_per_token: float) -> None:
        self._allowance = ms_per_token / 1000
        self._savings = _INITIAL_SAVINGS * self._allowance
        self._reserve = _reserve_of(grammar)
        self._is_spent = False

    def is_spent(self) -> bool:
        self._is_spent |= self._reserve.drawn() > _RESERVE * self._allowance
        return self._is_spent

    def earn(self) -> None:
        self._savings = min(self._savings + self._allowance, _MAX_SAVINGS * self._allowance)

    @contextmanager
    def charging(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._savings -= time.thread_time() - started
        if self._savings < 0:
            self._reserve.draw(-self._savings)
            self._savings = 0


def default_ms_per_token(vocab_size: int) -> float:
    """Return the default allowance, which grows with the vocabulary as a mask's cost does."""
    return max(10, vocab_size // 5000)


def too_slow_reason(ms_per_token: float) -> str:
    return (
        f"it takes over {ms_per_token:g} ms a token (--max-grammar-ms-per-token), which would hold "
        "up other requests. Remove nested repeats and other ambiguity from it"
    )


def too_slow_error(ms_per_token: float) -> RequestError:
    reason = f"The constraint became too slow: {too_slow_reason(ms_per_token)}."
    return RequestError(None, reason, code="limit_exceeded")


def trim_heap() -> None:
    """Call this for each new grammar. At intervals, it returns freed memory to the system.

    Each compiling thread has its own heap, and glibc keeps the holes that evicted grammars leave.
    """
    if next(_grammars) % _GRAMMARS_PER_TRIM == 0:
        trim()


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
