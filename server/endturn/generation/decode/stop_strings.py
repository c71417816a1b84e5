"""Cut a stream of text at a stop string, holding back only what could still become one."""

from endturn.core.conversation import Chat
from endturn.core.params import GenerationParams
from endturn.core.request import Request


class StopStrings:
    __slots__ = ("_first_characters", "_held", "_kept", "_stops", "match")

    def __init__(self, stops: tuple[str, ...], *, kept: tuple[str, ...] = ()) -> None:
        """A match stays in the text if it is one of `kept`."""
        self._stops = stops
        self._kept = kept
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.match: str | None = None

    def feed(self, piece: str, *, armed: bool = True) -> str:
        """Return the text that is safe to send. A match that ends while not `armed` is ignored."""
        text = self._held + piece
        if self._first_characters.isdisjoint(text):
            return text
        if armed and (found := self._first_match(text)):
            end, start = found
            self.match, self._held = text[start:end], ""
            return text[: end if self.match in self._kept else start]
        safe = next((i for i in range(len(text)) if self._could_begin(text, i)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """Return the match that ends first, so that the split into pieces does not matter."""
        spans = []
        for stop in self._stops:
            start = text.find(stop, max(len(self._held) - len(stop) + 1, 0))
            if start >= 0:
                spans.append((start + len(stop), start))
        return min(spans, default=None)

    def _could_begin(self, text: str, start: int) -> bool:
        if text[start] not in self._first_characters:
            return False
        rest = text[start:]
        return any(stop.startswith(rest) for stop in self._stops)


def end_strings_for(
    request: Request, params: GenerationParams, of_template: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the template's stop strings, if they apply to this request.

    Whatever turns off the end tokens turns these off too. A constrained answer ends where its
    grammar does, and may have to contain them.
    """
    if not of_template or not isinstance(request.prompts[0], Chat):
        return ()
    is_constrained = request.response_format or params.structured_outputs
    return () if is_constrained or params.ignore_eos or params.end_id is not None else of_template
