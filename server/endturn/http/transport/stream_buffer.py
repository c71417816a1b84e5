"""Write out streams. Under load, events share writes, and idle streams get keep-alives."""

import asyncio
from collections.abc import Callable
from time import monotonic

from endturn.http.transport.connection import Connection

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers the events.
]
# With fewer streams than this, the cost of a write for each token does not matter.
_MANY_STREAMS = 16
# Events gather for this share of the allowed delay. A busy loop needs the rest to write them.
_GATHERING_SHARE = 0.9
# These shares of the keep-alive interval add up to under 1, as silence is seen up to a round late.
_ROUND, _SILENCE = 0.25, 0.7


class FlushTimer:
    """Empties every buffer on one timer. A timer for each would cost what the writes save."""

    def __init__(self, max_delay_ms: int) -> None:
        self.delay = _GATHERING_SHARE * max_delay_ms / 1000
        self.open_streams = 0
        self._waiting: list[StreamBuffer] = []

    def schedule(self, buffer: "StreamBuffer") -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_later(self.delay, self._make_round)
        self._waiting.append(buffer)

    def _make_round(self) -> None:
        waiting, self._waiting = self._waiting, []
        for buffer in waiting:
            buffer.flush()


class StreamBuffer:
    """Gathers a stream's events for one write.

    It never waits for the client, because the connection drops one that has stopped reading.
    """

    __slots__ = ("_gathered", "_timer", "_transport", "last_at")

    def __init__(self, flush_timer: FlushTimer, transport: Connection) -> None:
        self._timer = flush_timer
        self._transport = transport
        self._gathered = b""
        self.last_at = float("-inf")

    def __enter__(self) -> "StreamBuffer":
        self._timer.open_streams += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.open_streams -= 1
        self.flush()

    def put(self, events: bytes, at_once: bool) -> None:
        flush_timer, was_empty = self._timer, not self._gathered
        before, self.last_at = self.last_at, monotonic()
        self._gathered += events
        # Holding an event gains nothing unless another is likely to join it.
        is_quick = self.last_at - before < flush_timer.delay
        if at_once or not is_quick or flush_timer.open_streams < _MANY_STREAMS:
            self.flush()
        elif was_empty:
            flush_timer.schedule(self)

    def take(self) -> bytes:
        """Remove and return the gathered events, for the caller to send."""
        events, self._gathered = self._gathered, b""
        return events

    def flush(self) -> None:
        events, self._gathered = self._gathered, b""
        # uvicorn has announced chunked encoding, and its own `send` would need a task.
        if events:
            self._transport.write(b"%x\r\n%b\r\n" % (len(events), events))


class KeepAliveTimer:
    """Sends keep-alives on idle streams, so that clients and proxies do not time out.

    One timer serves all streams, and reads the time of each buffer's last event.
    """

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
