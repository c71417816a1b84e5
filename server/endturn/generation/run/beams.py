"""Beam search over any local engine, by asking for one token's logprobs per beam per step.

It follows transformers' algorithm, so the two agree, but a beam ends on the whole stop set.
"""

import math
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from endturn.core.concurrency import gather
from endturn.core.params import MAX_LOGPROBS, GenerationParams
from endturn.engines.base import Delta, EngineRequest, Score
from endturn.engines.history import BanTracker
from endturn.generation.prepare.parameters import beam_width
from endturn.generation.run.pacing import Starter

# A bias this low is how OpenAI's clients ban a token.
_BAN = -100


@dataclass(frozen=True, slots=True)
class _Beam:
    ids: tuple[int, ...] = ()
    scores: tuple[Score, ...] = ()
    logprob: float = 0.0


async def search(
    engine: Starter, sequence: EngineRequest, has_stop_string: Callable[[list[int]], bool]
) -> list[Delta]:
    """Return the best `n` beams, best first, each as the single delta of a finished sequence."""
    params = sequence.params
    width = beam_width(params)
    # With this many, every beam still has `width` continuations that do not end it.
    wanted = max(2 * width, width + len(sequence.stop_ids))
    # Beams are ranked by raw logprobs, which show no ban, so the bans are applied here.
    banned = {token: -math.inf for token, bias in sequence.bias.items() if bias <= _BAN}
    bans = BanTracker(sequence)
    candidates_per_beam = MAX_LOGPROBS if banned or bans.is_active else min(wanted, MAX_LOGPROBS)
    step = EngineRequest(
        prompt_ids=sequence.prompt_ids,
        params=GenerationParams(
            temperature=0, cache_salt=params.cache_salt, priority=params.priority
        ),
        max_tokens=1,
        stop_ids=frozenset(),
        bias=banned,  # The bias keeps the chosen token legal even if no likely one is.
        logprobs=max(candidates_per_beam, params.top_logprobs),
        adapter=sequence.adapter,
        routing=sequence.routing,
    )

    def rating(beam: _Beam, length: int | None = None) -> float:
        return float(beam.logprob / (length or len(beam.ids)) ** params.length_penalty)

    def has_ended(beam: _Beam) -> bool:
        return beam.ids[-1] in sequence.stop_ids or (
            len(beam.ids) > params.min_tokens and has_stop_string(list(beam.ids))
        )

    first = await _one_token(engine, replace(step, prompt_logprobs=sequence.prompt_logprobs))
    live, deltas = [_Beam()], [first]
    ended: list[_Beam] = []
    for length in range(1, sequence.max_tokens + 1):
        held_back = sequence.stop_ids if length <= params.min_tokens else frozenset()
        illegal = held_back.union(banned)
        candidates = _candidates(live, deltas, params.beam_search_diversity_rate, illegal, bans)
        live = []
        for place, beam in enumerate(candidates):
            if not (length == sequence.max_tokens or has_ended(beam)):
                live.append(beam)
            elif place < width:
                ended.append(beam)
            if len(live) == width:
                break
        ended = sorted(ended, key=rating, reverse=True)[:width]

        optimistic = params.early_stopping == "never" and params.length_penalty > 0
        best_live = max(
            (rating(b, sequence.max_tokens if optimistic else None) for b in live), default=0
        )
        full = len(ended) == width
        if not live or (full and (params.early_stopping is True or best_live <= rating(ended[-1]))):
            break
        prompts = [[*sequence.prompt_ids, *beam.ids] for beam in live]
        deltas = await gather([_one_token(engine, replace(step, prompt_ids=p)) for p in prompts])

    return [
        Delta(
            token_ids=list(beam.ids),
            finish="stop" if beam.ids[-1] in sequence.stop_ids else "length",
            scores=list(beam.scores),
            prompt_scores=first.prompt_scores,
            cached_tokens=first.cached_tokens,
        )
        for beam in ended[: params.n]
    ]


def _candidates(
    beams: list[_Beam],
    deltas: list[Delta],
    diversity_rate: float,
    illegal: frozenset[int],
    bans: BanTracker,
) -> list[_Beam]:
    """Return every continuation of the beams, best first."""
    ranked = []
    for beam, delta in zip(beams, deltas, strict=True):
        if not delta.scores:
            continue
        [chosen] = delta.scores
        scored = [(t, Score(lp, i + 1, chosen.top)) for i, (t, lp) in enumerate(chosen.top)]
        legal = [pair for pair in scored if pair[0] not in illegal]
        completions = bans.banned_next(beam.ids)
        # As in sampling, word and n-gram bans are skipped if they would leave no token.
        free = [pair for pair in legal if pair[0] not in completions] or legal
        for sibling, (token_id, score) in enumerate(free or [(delta.token_ids[0], chosen)]):
            logprob = beam.logprob + score.logprob
            child = _Beam((*beam.ids, token_id), (*beam.scores, score), logprob)
            ranked.append((logprob - diversity_rate * sibling, child))
    return [child for _, child in sorted(ranked, key=lambda pair: pair[0], reverse=True)]


async def _one_token(engine: Starter, sequence: EngineRequest) -> Delta:
    async with aclosing(await engine.start(sequence)) as stream:
        return await stream.next()
