"""Cut a stream of text at a stop string, holding back only what could still become one."""


class StopStrings:
    __slots__ = ("_first_characters", "_held", "_keep_match", "_stops", "match")

    def __init__(self, stops: tuple[str, ...], *, keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.match: str | None = None

    def feed(self, piece: str, *, armed: bool = True) -> str:
        """The text that is safe to send. A match that completes while not `armed` is just text."""
        text = self._held + piece
        if self._first_characters.isdisjoint(text):
            return text
        if armed and (found := self._first_match(text)):
            end, start = found
            self.match, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        safe = next((i for i in range(len(text)) if self._could_begin(text, i)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The match that completes first, so that the split into pieces does not matter."""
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
