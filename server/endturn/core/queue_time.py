"""How long a request waited in an engine's queue. Engines measure it, and the server logs it."""

from contextvars import ContextVar
from time import perf_counter

_current: ContextVar["QueueTime"] = ContextVar("queue_time")


class QueueTime:
    """The waits of one request's sequences."""

    __slots__ = ("first_run_at", "longest")

    def __init__(self) -> None:
        self.longest: float | None = None
        """The longest wait in seconds, or None if no engine has reported one."""
        self.first_run_at: float | None = None
        """When the first wait ended, by `perf_counter`."""

    def collect(self) -> None:
        """Count every wait that begins in this task, or in a task that it starts."""
        _current.set(self)


class QueueWait:
    """One sequence's wait. Make it in the request's task, and end it from any thread."""

    __slots__ = ("_began", "_request")

    def __init__(self) -> None:
        self._request = _current.get(None)
        self._began = perf_counter()

    def end(self) -> None:
        """Note that the sequence runs now, or was abandoned. Only the first call counts."""
        self.report(perf_counter() - self._began, seconds_ago=0)

    def report(self, seconds: float, *, seconds_ago: float) -> None:
        """Like `end`, for a wait that the engine has timed itself."""
        request, self._request = self._request, None
        if request:
            request.longest = max(request.longest or 0.0, seconds)
            request.first_run_at = request.first_run_at or perf_counter() - seconds_ago
