"""What each named key is using: the tokens of its last minute, and its running sequences."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from endturn.http.auth import Owner
from endturn.http.settings import KeyLimits


class TokenBucket:
    """Holds a minute's tokens, and refills evenly. What is taken beyond its level is a debt."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.size = 0
        self._clock = clock
        self._used = 0.0
        self._refilled_at = clock()

    @property
    def level(self) -> float:
        self._refill()
        return self.size - self._used

    def resize(self, size: int) -> None:
        """Change the rate from now on. What has been used stays used."""
        self._refill()
        self.size = size

    def take(self, tokens: int) -> None:
        """Take tokens whatever the level, or give them back if the number is negative."""
        self._refill()
        self._used = max(self._used + tokens, 0)

    def seconds_until(self, level: float) -> float:
        """Return how long the bucket takes to reach the level, or to fill if that is sooner."""
        lacking = min(level, self.size) - self.level
        return lacking * 60 / self.size if lacking > 0 and self.size else 0

    def _refill(self) -> None:
        before, self._refilled_at = self._refilled_at, self._clock()
        self._used = max(self._used - (self._refilled_at - before) * self.size / 60, 0)


class Account:
    """One key's limits and usage in this process.

    Its batch lines wait where a live request would be refused, and use only what those leave.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.limits = KeyLimits()
        self.bucket = TokenBucket()
        """What live requests may spend. Batch lines never take it below half."""
        self._batch_bucket = TokenBucket()
        """What batch lines may spend. It is charged for everything, live or not."""
        self._running = {False: 0, True: 0}
        """The sequences of live requests, and those of batch lines."""
        self._has_released = asyncio.Event()
        self._next_line = asyncio.Lock()
        self._waiting_line: asyncio.Task[Any] | None = None

    def set_limits(self, limits: KeyLimits) -> None:
        self.limits = limits
        for bucket in self.bucket, self._batch_bucket:
            bucket.resize(limits.tokens_per_minute or 0)

    def charge(self, tokens: int, *, is_batched: bool, taken: int) -> int:
        """Charge a request for more tokens, or for fewer if the number is negative.

        `taken` is what the request has taken from `bucket` so far. Returns the new amount.
        """
        self._batch_bucket.take(tokens)
        if is_batched:
            spare = max(math.floor(self.bucket.level - self.bucket.size / 2), 0)
            tokens = max(min(tokens, spare), -taken)
        self.bucket.take(tokens)
        return taken + tokens

    def free_sequences(self, *, is_batched: bool) -> int | None:
        """Return how many more sequences may start, or None if there is no cap.

        Live requests do not count the batch lines, which could otherwise keep them out for hours.
        """
        if (cap := self.limits.max_concurrent_sequences) is None:
            return None
        return max(cap - self._running[False] - (self._running[True] if is_batched else 0), 0)

    def add_sequences(self, count: int, *, is_batched: bool) -> None:
        self._running[is_batched] += count
        if count < 0:
            self._has_released.set()

    @asynccontextmanager
    async def line_turn(self, sequences: int) -> AsyncIterator[int]:
        """Wait until a batch line fits under the cap, and give how many sequences it may run.

        The key's next line waits until this one has its tokens. So only one line at a time waits
        with places in the engine, which other keys' batches need too.
        """
        await self._next_line.acquire()
        line = self._waiting_line = asyncio.current_task()
        try:
            while True:
                width = min(sequences, self.limits.max_concurrent_sequences or sequences)
                if (free := self.free_sequences(is_batched=True)) is None or width <= free:
                    break
                await self._wait(1)
            yield width
        finally:
            self.end_turn(line)

    def end_turn(self, line: asyncio.Task[Any] | None) -> None:
        """Let the next batch line in, if it waits for this one."""
        if line and line is self._waiting_line:
            self._waiting_line = None
            self._next_line.release()

    async def wait_for_spare_tokens(self, tokens: int) -> None:
        """Wait until taking the tokens would leave half the bucket, or else until it is full."""
        while seconds := self._batch_bucket.seconds_until(tokens + self.bucket.size / 2):
            await self._wait(min(seconds, 1))

    async def _wait(self, seconds: float) -> None:
        """Wait for a request to end, but not for long, since a reload may raise a limit."""
        self._has_released.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_released.wait()


class Accounts:
    """The accounts by owner. They are kept apart from `Access`, so that they outlive a reload."""

    def __init__(self) -> None:
        self._by_id: dict[bytes, Account] = {}

    def of(self, owner: Owner) -> Account | None:
        """Return the owner's account with its present limits, or None if it needs no account."""
        limits = owner.limits
        if not (limits and (limits.tokens_per_minute or limits.max_concurrent_sequences)):
            return None
        if not (account := self._by_id.get(owner.id)):
            account = self._by_id[owner.id] = Account(owner.name or "")
        if account.limits is not limits:
            account.set_limits(limits)
        return account
