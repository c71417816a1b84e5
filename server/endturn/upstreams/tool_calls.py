"""Streams an upstream's tool calls one at a time, each as early as possible."""

import json
import secrets
from collections import deque
from dataclasses import dataclass, field

from endturn.core.chunk import Chunk
from endturn.core.tool_call_stream import CallStream, mend_surrogates
from endturn.upstreams.transport import json_object, malformed


@dataclass(eq=False, slots=True)
class UpstreamCall:
    """A tool call as it arrives, with its arguments in fragments."""

    id: str
    name: str
    fragments: list[str] = field(default_factory=list)
    is_closed: bool = False
    """The upstream will add nothing to it."""
    sent: int = 0
    _checked: tuple[int, bool] = (0, False)

    @property
    def arguments(self) -> str:
        return "".join(self.fragments)

    @property
    def is_whole(self) -> bool:
        if self._checked[0] < len(self.fragments):
            last = next((text for text in map(str.rstrip, reversed(self.fragments)) if text), "")
            is_whole = last.endswith("}") and json_object(self.arguments, finite=True) is not None
            self._checked = (len(self.fragments), is_whole)
        return self._checked[1]

    def extend(self, fragment: str) -> None:
        if self.is_closed and fragment.strip():
            raise malformed()
        if fragment:
            self.fragments.append(fragment)


class CallQueue:
    """Puts interleaved calls and text in order, since the Messages API cannot interleave them.

    The first call streams, and all else waits until its arguments are complete. A call that never
    completes becomes content, as on a local engine.
    """

    def __init__(self) -> None:
        self._stream = CallStream()
        self._waiting: deque[UpstreamCall] = deque()
        self._ids: set[str] = set()
        self._text: list[str] = []
        self._reasoning: list[str] = []

    def add(self, id: str, name: str) -> UpstreamCall:
        self._waiting.append(call := UpstreamCall(id, name))
        return call

    def pass_on(self, chunk: Chunk) -> None:
        """Add what can be sent so far to the chunk, and hold back text that has to wait."""
        if self._waiting:
            self._advance(chunk, cut_off=False)

    def finish(self, chunk: Chunk) -> None:
        """Add all that is left to the chunk that has the finish reason."""
        for call in self._waiting:
            call.is_closed = True
        self._advance(chunk, cut_off=chunk.finish_reason in ("length", "content_filter"))
        chunk.tool_calls = self._stream.whole or None
        if chunk.finish_reason in ("stop", "tool_calls"):  # OpenAI says stop after a named call.
            chunk.finish_reason = "tool_calls" if chunk.tool_calls else "stop"

    def _advance(self, chunk: Chunk, *, cut_off: bool) -> None:
        stream, waiting = self._stream, self._waiting
        if stream.is_open:
            self._text += filter(None, [chunk.text])
            self._reasoning += filter(None, [chunk.reasoning])
            chunk.text = chunk.reasoning = ""
        while waiting:
            call = waiting[0]
            if call.name and (call.fragments or call.is_closed):  # The name is complete by then.
                self._send(chunk, call)
            is_awaited = len(waiting) > 1 or self._text or self._reasoning
            if not (call.is_closed or (is_awaited and call.name and call.is_whole)):
                return
            call.is_closed = True
            self._settle(chunk, waiting.popleft(), cut_off=cut_off and not waiting)

    def _send(self, chunk: Chunk, call: UpstreamCall) -> None:
        if not self._stream.is_open:
            is_usable = call.id and call.id not in self._ids
            self._ids.add(id := call.id if is_usable else f"call_{secrets.token_hex(12)}")
            self._stream.begin(id, call.name)
        self._stream.extend(chunk, "".join(call.fragments[call.sent :]))
        call.sent = len(call.fragments)

    def _settle(self, chunk: Chunk, call: UpstreamCall, *, cut_off: bool) -> None:
        arguments = call.arguments
        if call.name and (call.is_whole or not (arguments.strip() or cut_off)):
            self._stream.end(chunk)
        elif call.name or arguments:
            if self._stream.is_open:
                self._stream.abandon(chunk)
            written = f'{{"name": {json.dumps(call.name)}, "arguments": {arguments}'
            chunk.text += mend_surrogates(written) + ("" if cut_off else "}")
        chunk.text += "".join(self._text)
        chunk.reasoning += "".join(self._reasoning)
        self._text, self._reasoning = [], []
