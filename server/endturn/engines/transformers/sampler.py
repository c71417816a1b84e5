"""Choose one sequence's next token, with the steps in the order of vLLM's GPU sampler."""

import secrets
from collections.abc import Sequence

import torch
from torch import Tensor

from endturn.core.errors import EngineError
from endturn.engines.base import EngineRequest, Score, dead_end
from endturn.engines.logits import NEVER, Bans, Narrowing, is_greedy
from endturn.grammar.matcher import Matcher


class Sampler:
    def __init__(self, sequence: EngineRequest, matcher: Matcher | None) -> None:
        params = sequence.params
        self._sequence = sequence
        self._bans = Bans.of(sequence)
        self._narrowing = None if is_greedy(params) else Narrowing.of(params)
        self._penalizes = any(
            map(params.asks_for, ("repetition_penalty", "frequency_penalty", "presence_penalty"))
        )
        self._reads_history = bool(self._bans or self._penalizes or params.top_p_decay < 1)
        self._random: torch.Generator | None = None
        self._matcher = matcher

    def choose(self, logits: Tensor, tokens: list[int]) -> int:
        """Sample the next token. `tokens` is the prompt and the answer so far."""
        sequence = self._sequence
        prompt_length = len(sequence.prompt_ids)
        history = torch.tensor(
            tokens if self._reads_history else [], dtype=torch.long, device=logits.device
        )
        logits = self._restrict(logits.to(torch.float32, copy=True), len(tokens) - prompt_length)
        if self._penalizes:
            logits = self._penalize(logits, history, prompt_length)
        if self._bans:
            logits = self._bans.apply(logits, history, prompt_length)

        best, choice = logits.max(dim=0)
        if best == NEVER:
            raise dead_end()
        if not best.isfinite():
            raise EngineError("The model's logits are not finite. Try --dtype float32.")
        if self._narrowing:
            choice = self._draw(self._narrowing.apply(logits, history[prompt_length:]))
        token = int(choice)
        if self._matcher and not self._matcher.accept(token):
            raise dead_end()
        return token

    def _restrict(self, logits: Tensor, produced: int) -> Tensor:
        sequence, params = self._sequence, self._sequence.params
        if self._matcher:
            barred = torch.from_numpy(~self._matcher.mask(len(logits)))
            logits.masked_fill_(barred.to(logits.device), NEVER)
        if allowed := list(params.allowed_token_ids):
            kept = logits[allowed]
            logits.fill_(NEVER)[allowed] = kept
        if sequence.bias:
            logits[list(sequence.bias)] += logits.new_tensor(list(sequence.bias.values()))
        if produced < params.min_tokens:
            stop_ids = list(sequence.stop_ids)
            held_back = logits[stop_ids]
            logits[stop_ids] = NEVER
            if self._matcher and logits.max() == NEVER:  # A complete grammar can only end.
                logits[stop_ids] = held_back
        return logits

    def _penalize(self, logits: Tensor, history: Tensor, prompt_length: int) -> Tensor:
        params = self._sequence.params
        seen = logits[history]
        scale = params.repetition_penalty
        logits[history] = torch.where(seen > 0, seen / scale, seen * scale)
        counts = torch.bincount(history[prompt_length:], minlength=len(logits))
        return logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)

    def _draw(self, logits: Tensor) -> Tensor:
        if self._random is None:
            seed = self._sequence.seed
            # The CPU generator reads only a seed's low 32 bits, so the high ones are mixed in.
            seed = secrets.randbits(63) if seed is None else seed ^ (seed >> 32)
            self._random = torch.Generator(logits.device).manual_seed(seed)
        return torch.multinomial(logits.softmax(dim=0), 1, generator=self._random)


def score(
    logits: Tensor, tokens: list[int], alternatives: int, scored_ids: Sequence[int] = ()
) -> list[Score]:
    """Return each token's logprob, rank and alternatives, from the raw logits that preceded it.

    The alternatives are the `scored_ids` if there are any, and otherwise the likeliest tokens.
    """
    logprobs = logits.float().log_softmax(dim=-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = (logprobs > chosen).sum(dim=-1) + 1
    if scored_ids:
        others = torch.tensor(scored_ids, device=logits.device).expand(len(tokens), -1)
    else:
        others = logprobs.topk(alternatives, dim=-1).indices
    theirs = logprobs.gather(1, others)
    columns = chosen[:, 0].tolist(), ranks.tolist(), others.tolist(), theirs.tolist()
    return [
        Score(logprob, rank, list(zip(ids, values, strict=True)))
        for logprob, rank, ids, values in zip(*columns, strict=True)
    ]
