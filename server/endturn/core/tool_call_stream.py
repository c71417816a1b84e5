"""Streams a choice's tool calls in fragments that are safe for every client."""

import re

from endturn.core.chunk import CallDelta, CallStep, Chunk, ToolCall

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# Each match begins at a backslash that is not itself escaped.
_HALF_PAIR = re.compile(rf"{_HIGH}{_LOW}|\\\\|({_HIGH}|{_LOW}|[\ud800-\udfff])")
_UNDECIDED = re.compile(rf"{_HIGH}{_LOW}|\\\\|((?:{_HIGH})?\\(?:u[0-9a-fA-F]{{0,3}})?\Z|{_HIGH}\Z)")


def mend_surrogates(json_text: str) -> str:
    """Replace each lone surrogate with U+FFFD. JSON can escape one, but UTF-8 cannot encode it."""
    if json_text.isascii() and "\\u" not in json_text:
        return json_text
    return _HALF_PAIR.sub(lambda found: "\ufffd" if found[1] else found[0], json_text)


class CallStream:
    """Turns the text of consecutive tool calls into `CallDelta`s, and adds them to chunks.

    A fragment cannot be taken back, and some clients run a call as soon as its arguments parse. So
    nothing is sent before the first key, and a closing brace is held until `end`. The fragments of
    an abandoned call therefore never form valid JSON.
    """

    def __init__(self) -> None:
        self.whole: list[ToolCall] = []
        self._begun = 0
        self._open: CallDelta | None = None
        self._sent: list[str] = []
        self._held = ""

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def begin(self, id: str, name: str) -> None:
        self._open = CallDelta("begin", self._begun, id, name)
        self._sent, self._held = [], ""

    def extend(self, chunk: Chunk, fragment: str) -> None:
        text = self._held + fragment
        ready = _ready_length(text) if self._sent or ":" in fragment else 0
        self._held = text[ready:]
        self._send(chunk, text[:ready])

    def end(self, chunk: Chunk, id: str = "") -> None:
        """End the open call. An `id` replaces its first one, so the deltas must not be sent."""
        self._send(chunk, self._held if self._sent or self._held.strip() else "{}")
        call = self._step(chunk, "end")
        self.whole.append(ToolCall(id or call.id, call.name, "".join(self._sent)))
        self._open = None

    def abandon(self, chunk: Chunk) -> None:
        if self._sent:
            self._step(chunk, "abandon")
        self._open = None

    def _send(self, chunk: Chunk, text: str) -> None:
        if not text:
            return
        if not self._sent:
            self._begun += 1
            self._step(chunk, "begin")
        self._sent.append(self._step(chunk, "arguments", mend_surrogates(text)).arguments)

    def _step(self, chunk: Chunk, kind: CallStep, arguments: str = "") -> CallDelta:
        call = self._open
        assert call
        delta = CallDelta(kind, call.index, call.id, call.name, arguments)
        if chunk.call_deltas is None:
            chunk.call_deltas = []
        chunk.call_deltas.append(delta)
        return delta


def split_steps(chunk: Chunk) -> tuple[list[CallDelta], list[CallDelta]]:
    """Split the call deltas into those that continue an earlier call and those after the text.

    A call that began and was abandoned within the chunk is left out, since no client has seen it.
    """
    steps = chunk.call_deltas or []
    first = next((i for i, step in enumerate(steps) if step.kind == "begin"), len(steps))
    abandoned = {step.index for step in steps[first:] if step.kind == "abandon"}
    return steps[:first], [step for step in steps[first:] if step.index not in abandoned]


def _ready_length(text: str) -> int:
    """Return how much can be sent: all but a final brace or a possible half surrogate pair."""
    visible = text.rstrip()
    if not visible or visible.endswith("}"):
        return max(len(visible) - 1, 0)
    if "\\" not in text:
        return len(text)
    return next((found.start() for found in _UNDECIDED.finditer(text) if found[1]), len(text))
