"""The sampling steps that vLLM lacks: their settings, and what each does to one row of logits.

The transformers engine calls this code directly. `vllm/logits_batch.py` applies the same rules
to a whole batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from endturn.core.params import GenerationParams
from endturn.engines.base import EngineRequest

NEVER = float("-inf")
# Checkpoints ask for greedy decoding with a temperature such as 1e-6. At this one, a logit that is
# 0.0002 behind the best already has less than one chance in a hundred million.
GREEDY_TEMPERATURE = 1e-5


def is_greedy(params: GenerationParams) -> bool:
    return params.temperature <= GREEDY_TEMPERATURE or params.top_p == 0 or params.top_k == 1


@dataclass(frozen=True, slots=True)
class Bans:
    """Forbids the token that would repeat an n-gram or complete a banned word."""

    ngram_size: int
    runs: Sequence[Sequence[int]]

    @classmethod
    def of(cls, sequence: EngineRequest) -> Self | None:
        size = sequence.params.no_repeat_ngram_size
        return cls(size, sequence.banned_runs) if size or sequence.banned_runs else None

    def apply(self, logits: Tensor, history: Tensor, prompt_length: int) -> Tensor:
        hits = torch.zeros_like(logits)
        if 0 < self.ngram_size <= len(history):
            _count_completions(hits, history.unfold(0, self.ngram_size, 1), history)
        answer = history[prompt_length:]
        for length in {len(run) for run in self.runs if len(run) <= len(answer) + 1}:
            runs = answer.new_tensor([run for run in self.runs if len(run) == length])
            _count_completions(hits, runs, answer)
        allowed = logits.masked_fill(hits > 0, NEVER)
        # If every token is banned, the bans are skipped, because sampling would give NaNs.
        return torch.where(allowed.max() > NEVER, allowed, logits)


def _count_completions(hits: Tensor, runs: Tensor, history: Tensor) -> None:
    """Add 1 to `hits` at each run's last token if the history ends with the rest of the run."""
    tail = history[len(history) - (runs.shape[1] - 1) :]
    begun = (runs[:, :-1] == tail).all(dim=1)
    hits.index_add_(0, runs[:, -1].long(), begun.to(hits.dtype))


@dataclass(frozen=True, slots=True)
class Narrowing:
    """Applies temperature, min_p, top_k and a top_p that may decay, in vLLM's order."""

    temperature: float
    min_p: float
    top_k: int
    top_p: float
    decay: float
    floor: float
    reset_ids: Sequence[int]

    @classmethod
    def of(cls, params: GenerationParams) -> Self:
        return cls(
            params.temperature,
            params.min_p,
            params.top_k,
            params.top_p,
            params.top_p_decay,
            min(params.top_p_min, params.top_p),
            params.top_p_reset_ids,
        )

    def apply(self, logits: Tensor, answer: Tensor) -> Tensor:
        # With the best logit at 0, a small temperature cannot overflow upwards.
        logits = (logits - logits.max()) / self.temperature
        if self.min_p:
            logits = logits.masked_fill(logits.exp() < self.min_p, NEVER)
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], NEVER)
        if self.decay < 1:
            return _nucleus(logits, self._decayed_top_p(answer))
        return _nucleus(logits, self.top_p) if self.top_p < 1 else logits

    def _decayed_top_p(self, answer: Tensor) -> Tensor:
        is_reset = (answer[:, None] == answer.new_tensor(self.reset_ids)).any(dim=1)
        steps_since_reset = (is_reset.flip(0).cumsum(0) == 0).sum()
        return (self.top_p * self.decay**steps_since_reset).clamp(min=self.floor)


def _nucleus(logits: Tensor, top_p: Tensor | float) -> Tensor:
    probs = candidates = logits.softmax(dim=0)
    if logits.device.type == "cpu":
        # Sorting is most of the cost, and the tokens under this bound hold less than 1 - top_p.
        candidates = probs[probs >= (1 - top_p) / len(probs) / 2]
    ranked = candidates.sort(descending=True).values
    needed = ranked.cumsum(dim=0) - ranked < top_p
    cutoff = torch.where(needed, ranked, probs.max()).min()
    return logits.masked_fill(probs < cutoff, NEVER)
