"""Rules that read a sequence's token ids in plain Python, so that they need no torch."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Self

from endturn.core.params import GenerationParams, RepetitionDetection
from endturn.engines.base import EngineRequest, Finish


class BanTracker:
    """Finds the tokens that would complete a banned word or repeat an n-gram.

    N-grams include the prompt, and banned words count only within the answer.
    """

    def __init__(self, sequence: EngineRequest) -> None:
        self._runs = sequence.banned_runs
        self._ngram_size = sequence.params.no_repeat_ngram_size
        self.is_active = bool(self._runs or self._ngram_size)
        self._prompt_length = len(sequence.prompt_ids)
        self._history = list(sequence.prompt_ids)
        self._window = max([self._ngram_size, *map(len, self._runs)])
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._index(self._history)

    def append(self, token: int) -> None:
        """Add the answer's next token."""
        self._history.append(token)
        if self._ngram_size:
            self._index(self._history[-self._ngram_size :])

    def banned_next(self, branch: Sequence[int] = ()) -> set[int]:
        """Return the banned next tokens, as if `branch`, such as a beam, had been appended."""
        if not self.is_active:
            return set()
        recent = (*self._history[-self._window :], *branch)
        produced = len(self._history) + len(branch) - self._prompt_length
        banned = {
            run[-1]
            for run in self._runs
            if len(run) <= produced + 1 and recent[1 - len(run) :] == run[:-1]
        }
        context = recent[max(len(recent) - self._ngram_size + 1, 0) :]
        banned.update(ngram[-1] for ngram in self._ngrams(recent) if ngram[:-1] == context)
        return banned.union(self._followers.get(context, ()))

    def _index(self, ids: Sequence[int]) -> None:
        for ngram in self._ngrams(ids):
            self._followers[ngram[:-1]].add(ngram[-1])

    def _ngrams(self, ids: Sequence[int]) -> Iterator[tuple[int, ...]]:
        if size := self._ngram_size:
            for end in range(size, len(ids) + 1):
                yield tuple(ids[end - size : end])


class LoopDetector:
    """Detects an answer that ends in `min_count` copies of a pattern: `repetition_detection`.

    In such an answer, each of the last `size * (min_count - 1)` tokens equals the one `size` before
    it. So only the distances to a new token's earlier positions are tried as sizes.
    """

    def __init__(self, rule: RepetitionDetection, min_tokens: int) -> None:
        self._rule = rule
        self._min_tokens = min_tokens
        self._length = 0
        self._positions: defaultdict[int, deque[int]] = defaultdict(deque)
        self._runs: dict[int, int] = {}

    @classmethod
    def of(cls, params: GenerationParams) -> Self | None:
        rule = params.repetition_detection
        return cls(rule, params.min_tokens) if rule else None

    def loops_with(self, token: int) -> bool:
        """Add the answer's next token, and return whether the answer then ends in a loop."""
        rule, positions = self._rule, self._positions[token]
        self._length = here = self._length + 1
        while positions and here - positions[0] > rule.max_pattern_size:
            positions.popleft()
        sizes = (here - earlier for earlier in positions if here - earlier >= rule.min_pattern_size)
        self._runs = {size: self._runs.get(size, 0) + 1 for size in sizes}
        positions.append(here)
        return here >= self._min_tokens and any(
            run >= size * (rule.min_count - 1) for size, run in self._runs.items()
        )


def finish_reason(
    sequence: EngineRequest, token: int, produced: int, loops: LoopDetector | None
) -> Finish | None:
    """Return why the answer ends at `token`, which `produced` includes, or None if it goes on."""
    if token in sequence.stop_ids:
        return "stop"
    if produced >= sequence.max_tokens:
        return "length"
    return "repetition" if loops and loops.loops_with(token) else None


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Return the length of the common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
