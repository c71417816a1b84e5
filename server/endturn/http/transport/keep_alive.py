"""Something to say on streams that have fallen silent, lest a client or a proxy give up."""

import asyncio
from collections.abc import Callable
from time import monotonic

from endturn.http.transport.stream_buffer import StreamBuffer

# A silence is noticed up to a round late, so the two add up to just under the interval.
_ROUND, _SILENCE = 0.25, 0.7


class KeepAliveTimer:
    """One timer for all streams. It reads the time that each buffer notes anyway."""

    def __init__(self, interval: float) -> None:
        """No stream is silent for longer than `interval`, unless that is 0."""
        self.interval = interval
        self._streams: dict[StreamBuffer, tuple[float, Callable[[], bytes]]] = {}
        self._is_running = False

    def watch(self, buffer: StreamBuffer, keep_alive: Callable[[], bytes]) -> None:
        self._streams[buffer] = (monotonic(), keep_alive)
        if self.interval and not self._is_running:
            self._schedule()

    def forget(self, buffer: StreamBuffer) -> None:
        del self._streams[buffer]

    def _schedule(self) -> None:
        self._is_running = True
        asyncio.get_running_loop().call_later(_ROUND * self.interval, self._make_round)

    def _make_round(self) -> None:
        self._is_running = False
        if self._streams:
            self._schedule()
        long_ago = monotonic() - _SILENCE * self.interval
        for buffer, (opened_at, keep_alive) in self._streams.items():
            if max(opened_at, buffer.last_at) <= long_ago:
                buffer.put(keep_alive(), at_once=True)
