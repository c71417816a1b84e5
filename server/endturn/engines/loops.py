"""vLLM's `repetition_detection`, for the engines that lack it."""

from collections import defaultdict, deque
from typing import Self

from endturn.core.params import GenerationParams, RepetitionDetection


class LoopDetector:
    """Tells when an answer ends in `min_count` copies of one pattern.

    That is so when the last `size * (min_count - 1)` tokens each equal the one `size` before. Only
    the earlier places of a new token can extend such a run, so no other size is looked at.
    """

    def __init__(self, rule: RepetitionDetection, min_tokens: int) -> None:
        self._rule = rule
        self._min_tokens = min_tokens
        self._length = 0
        self._places: defaultdict[int, deque[int]] = defaultdict(deque)
        self._runs: dict[int, int] = {}

    @classmethod
    def of(cls, params: GenerationParams) -> Self | None:
        rule = params.repetition_detection
        return cls(rule, params.min_tokens) if rule else None

    def loops_with(self, token: int) -> bool:
        """Take the answer's next token."""
        rule, places = self._rule, self._places[token]
        self._length = here = self._length + 1
        while places and here - places[0] > rule.max_pattern_size:
            places.popleft()
        sizes = (here - place for place in places if here - place >= rule.min_pattern_size)
        self._runs = {size: self._runs.get(size, 0) + 1 for size in sizes}
        places.append(here)
        return here >= self._min_tokens and any(
            run >= size * (rule.min_count - 1) for size, run in self._runs.items()
        )
