"""Read the calls with which a turn ends although its reasoning was never closed."""

from collections.abc import Callable
from functools import partial

from endturn.model.formats.reading.call_reader import CallReader
from endturn.model.formats.reading.cursor import Cursor, Reading, Write
from endturn.model.formats.reading.reply_markers import ReplyMarkers
from endturn.model.formats.tool_format import CallEvent

# Reasoning that goes on for this long after a call broke is no longer taken for the call's rest.
_MAX_BROKEN_REST = 2048


class LastCalls:
    """Tries each call in the reasoning, and keeps its events until the end of the turn confirms it.

    Models also draft calls while they reason. Those are followed by more reasoning, or by its
    closing marker.
    """

    def __init__(
        self,
        cursor: Cursor,
        markers: ReplyMarkers,
        new_reader: Callable[[Callable[[CallEvent], object], Write], CallReader],
    ) -> None:
        self.events: list[CallEvent] = []
        self.broken: list[str] = []
        """The text of a last call that could not be read."""
        self._cursor = cursor
        self._markers = markers
        self._new_reader = partial(new_reader, self.events.append, self._keep_broken)
        self._calls = self._new_reader()
        self._tried_to = 0
        self._searched_to = 0

    def read(self, stop: str) -> Reading[bool]:
        """Read to the end of the turn if only calls are left. Otherwise do not move."""
        cursor, start = self._cursor, self._cursor.position
        if start < self._tried_to:
            return False
        self.events.clear()
        self.broken.clear()
        self._searched_to = max(self._searched_to, start)
        attempt = self._attempt(stop)
        # The attempt is run a step at a time, or an unfinished value would swallow the answer.
        while (end := self._find_close()) is None:
            try:
                next(attempt)
            except StopIteration as result:
                if result.value:
                    return True
                end = cursor.position
                break
            cursor.wake_for_next_piece()
            yield
        else:
            self._calls = self._new_reader()  # The old one was stopped in the middle of a call.
        self._tried_to = end
        cursor.move_to(start)
        return False

    def _find_close(self) -> int | None:
        """Return where the closing marker is, if it has arrived."""
        close = self._markers.reasoning_close[0].strip()
        if self._searched_to + len(close) > self._cursor.length:
            return None
        found = self._cursor.find(close, self._searched_to)
        self._searched_to = self._cursor.length - len(close) + 1 if found is None else found
        return found

    def _attempt(self, stop: str) -> Reading[bool]:
        cursor, markers = self._cursor, self._markers
        while (yield from self._calls.read(at_start=False)):
            if self.broken:
                return (yield from self._rest_of_broken_call(stop))
            while (yield from cursor.any_of(markers.call_closes + markers.answer_closes)):
                pass
            yield from cursor.spaces()
            if cursor.is_over:
                return not cursor.cut_off
        return False

    def _rest_of_broken_call(self, stop: str) -> Reading[bool]:
        """Consume the rest of the turn, if it ends as a call does and starts no other."""
        cursor = self._cursor
        rest = yield from cursor.peek(_MAX_BROKEN_REST)
        if len(rest) == _MAX_BROKEN_REST or cursor.cut_off or stop in rest:
            return False
        if rest.strip() and not rest.rstrip().endswith(self._markers.call_closes or tuple("}])")):
            return False
        self._keep_broken(cursor.advance(len(rest)))
        return True

    def _keep_broken(self, text: str) -> None:
        self.broken.append(self._cursor.visible(text))
