"""Count a reply's thinking against a budget. It reads text, so markers may be split in any way."""

from endturn.model.formats import ReasoningFormat


class ThoughtMeter:
    def __init__(self, format: ReasoningFormat, budget: int, *, is_open: bool) -> None:
        self._format = format
        self._opening = format.reopen + format.open.strip()
        self._left = budget
        self._is_open = is_open
        self._recent = "" if is_open else format.reopen
        """The end of the text, as far as it could be the start of the next marker."""
        self.is_done = False
        """No thought can follow."""

    def admits(self, piece: str) -> bool:
        """Take one token's text, unless it would be thinking beyond the budget."""
        text = self._recent + piece
        if self._is_open:
            return self._think(text)
        if not self.is_done:
            self._look_for_opening(text)
        return True

    def _think(self, text: str) -> bool:
        close = self._format.close
        if close in text:
            self._is_open, self.is_done = False, not self._format.reopen
            self._recent = text.partition(close)[2]
            return True
        begun = _unfinished(close, text)
        # A marker that has begun may be finished, or its first half would stay in the thought.
        if self._left <= 0 and not 0 < len(self._recent) < len(begun):
            return False
        self._left -= 1
        self._recent = begun
        return True

    def _look_for_opening(self, text: str) -> None:
        """Only a message can open with a thought. Further in, the marker is just text."""
        opening = self._opening
        if self._format.reopen:
            self._is_open, self._recent = opening in text, text[-len(opening) :]
        else:
            self._recent = text = text.lstrip()
            self._is_open = text.startswith(opening)
            self.is_done = not (self._is_open or opening.startswith(text))
        if self._is_open:
            self._recent = ""
            if self._format.close in (rest := text.partition(opening)[2]):
                self._think(rest)


def _unfinished(marker: str, text: str) -> str:
    """The longest end of the text with which the marker begins."""
    if marker[0] not in text:
        return ""
    starts = (marker[:length] for length in range(len(marker) - 1, 0, -1))
    return next((start for start in starts if text.endswith(start)), "")
