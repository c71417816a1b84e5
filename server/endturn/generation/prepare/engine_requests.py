"""Check parameters against a model's vocabulary and limits, and build the engine's requests."""

import math
from dataclasses import dataclass, replace
from typing import Any

from endturn.core.errors import RequestError
from endturn.core.params import MAX_BIASES, MAX_STOP_IDS, PARAM_INFO, GenerationParams
from endturn.engines.base import EngineRequest
from endturn.generation.prepare.logprob_limit import prompt_alternatives
from endturn.generation.prepare.prompts import Prompt, check_token_ids
from endturn.model.tokenizer.codec import Codec

# More would overflow a buffer in vLLM's GPU sampler.
_MAX_BAD_WORD_TOKENS = 1024

_WITH_TOKEN_IDS = tuple(name for name, info in PARAM_INFO.items() if info.token_ids)


@dataclass(frozen=True, slots=True)
class EngineRequestBuilder:
    codec: Codec
    end_ids: frozenset[int]
    vocab_size: int
    context_length: int

    def end_ids_for(self, params: GenerationParams, prompt: Prompt | None = None) -> frozenset[int]:
        if params.ignore_eos:
            return frozenset()
        if params.end_id is not None:
            return frozenset([params.end_id])
        return self.end_ids | prompt.end_ids if prompt and prompt.end_ids else self.end_ids

    def plan(self, params: GenerationParams) -> EngineRequest:
        """Build the part that all of a request's sequences share. `place` adds one prompt to it."""
        for name in _WITH_TOKEN_IDS:
            if ids := getattr(params, name):
                check_token_ids(name, [ids] if isinstance(ids, int) else ids, self.vocab_size)

        runs = self._bad_runs(params.bad) if params.bad else []
        banned = {*params.bad_token_ids, *(run[0] for run in runs if len(run) == 1)}
        stop_ids = self._stop_ids(params, None, banned)
        ranked = (params.best_of or 0) > params.n
        likeliest = 0 if params.logprob_token_ids else params.top_logprobs
        return EngineRequest(
            prompt_ids=[],
            params=params,
            max_tokens=self.context_length if params.max_tokens is None else params.max_tokens,
            stop_ids=stop_ids,
            bias=_merge_biases(params, banned),
            banned_runs=tuple(run for run in runs if len(run) > 1),
            logprobs=likeliest if params.logprobs or ranked else None,
            scored_ids=tuple(dict.fromkeys(params.logprob_token_ids)),
            prompt_logprobs=prompt_alternatives(params),
        )

    def place(self, planned: EngineRequest, prompt: Prompt, **extras: Any) -> EngineRequest:
        if prompt.end_ids:
            banned = {token_id for token_id, bias in planned.bias.items() if bias == -math.inf}
            planned = replace(planned, stop_ids=self._stop_ids(planned.params, prompt, banned))
        # max_tokens is a ceiling, so the context may lower it.
        max_tokens = min(planned.max_tokens, self.context_length - len(prompt.ids))
        if (min_tokens := planned.params.min_tokens) > max_tokens:
            raise RequestError(
                "min_tokens",
                f"{min_tokens} is more than the {max_tokens} tokens that max_tokens "
                "and the context allow.",
            )
        # Scoring a prompt still takes one step, whose token is dropped.
        steps = max(max_tokens, 1)
        return replace(
            planned, prompt_ids=prompt.ids, media=prompt.media, max_tokens=steps, **extras
        )

    def _stop_ids(
        self, params: GenerationParams, prompt: Prompt | None, banned: set[int]
    ) -> frozenset[int]:
        """Return the tokens that end the answer. Raise if they are too many, or leave no other."""
        stop_ids = self.end_ids_for(params, prompt).union(params.stop_token_ids)
        if len(stop_ids) > MAX_STOP_IDS:
            reason = f"with the server's own, {len(stop_ids)} tokens would end the answer."
            raise RequestError("stop_token_ids", f"{reason} The limit is {MAX_STOP_IDS}.")
        held_back = stop_ids if params.min_tokens else frozenset()
        if params.allowed_token_ids and not set(params.allowed_token_ids) - banned - held_back:
            reason = "every id is banned, or is a stop token that min_tokens forbids."
            raise RequestError("allowed_token_ids", reason)
        return stop_ids

    def _bad_runs(self, words: tuple[str, ...]) -> list[tuple[int, ...]]:
        # A word is tokenized differently at the start of a text and after a space.
        variants = {s for word in words for s in (word, word.lstrip(), " " + word.lstrip())}
        wanted = (s for s in variants if s.strip() or s in words)
        runs = sorted({tuple(self.codec.encode(variant)) for variant in wanted} - {()})
        if (total := sum(map(len, runs))) > _MAX_BAD_WORD_TOKENS:
            raise RequestError(
                "bad",
                f"the words make {total} tokens with and without a leading space, "
                f"and the limit is {_MAX_BAD_WORD_TOKENS}.",
            )
        for run in runs:
            check_token_ids("bad", run, self.vocab_size)
        return runs


def for_choice(sequence: EngineRequest, index: int) -> EngineRequest:
    """Return the sequence for one choice, with a seed of its own."""
    seed = sequence.params.seed
    # vLLM stores a seed as an int64, and takes -1 for none.
    return sequence if seed is None else replace(sequence, seed=(seed + index) % 2**63)


def continued(sequence: EngineRequest, answer: list[int]) -> EngineRequest:
    """Return the sequence that goes on after the tokens of an answer so far, with no grammar."""
    changes = {
        "min_tokens": max(sequence.params.min_tokens - len(answer), 0),
        # Another server's cache can be fetched only once, and the first sequence did that.
        "kv_transfer_params": {},
        "ec_transfer_params": {},
    }
    return replace(
        sequence,
        prompt_ids=sequence.prompt_ids + answer,
        params=sequence.params.model_copy(update=changes),
        max_tokens=sequence.max_tokens - len(answer),
        grammar=None,
        prompt_logprobs=None,
    )


def _merge_biases(params: GenerationParams, banned: set[int]) -> dict[int, float]:
    if not (params.logit_bias or params.embedding_bias or banned):
        return {}
    bias = dict(params.logit_bias)
    for token_id, amount in params.embedding_bias.items():
        bias[token_id] = bias.get(token_id, 0.0) + amount
    bias |= dict.fromkeys(banned, -math.inf)
    if len(bias) > MAX_BIASES:
        sources = ("logit_bias", "embedding_bias", "bad_token_ids", "bad")
        largest = max(sources, key=lambda name: len(getattr(params, name)))
        raise RequestError(
            largest,
            f"{len(bias)} tokens are biased or banned in all, and the limit is {MAX_BIASES}.",
        )
    return bias
