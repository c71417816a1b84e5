"""Translates sampling parameters into a llama-server request for an answer's next tokens."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from endturn.core.params import GenerationParams
from endturn.engines.base import Conflict, EngineRequest
from endturn.engines.logits import is_greedy

_ALWAYS = {
    "stream": True,
    "return_progress": True,
    "response_fields": ["stop"],  # The closing event would repeat the prompt and every setting.
    # A GGUF's metadata can switch mirostat on, and it replaces all other samplers.
    "mirostat": 0,
}


def conflict_in(params: GenerationParams) -> Conflict | None:
    if params.echo and params.logprobs:
        reason = "the llamacpp engine cannot score a prompt, so it cannot go with logprobs."
        return Conflict(("echo",), reason)
    for name in ("frequency_penalty", "presence_penalty"):
        # llama.cpp has one window for all penalties, but only repetition_penalty should count the
        # prompt.
        if params.asks_for(name) and params.asks_for("repetition_penalty"):
            reason = "the llamacpp engine cannot apply it together with repetition_penalty."
            return Conflict((name, "repetition_penalty"), reason)
    return None


def tokens_until_change(sequence: EngineRequest, answer: list[int]) -> int:
    """Return how many tokens one request can generate before its settings must change."""
    params, produced = sequence.params, len(answer)
    if params.presence_penalty or _top_p_may_change(params, answer):
        return 1
    return (params.min_tokens if produced < params.min_tokens else sequence.max_tokens) - produced


def to_request(
    sequence: EngineRequest, answer: list[int], *, count: int, seed: int, banned: Iterable[int]
) -> dict[str, Any]:
    """Build a /completion body. `banned` must include all of the sequence's own bans."""
    penalties, refunds = _penalties(sequence, answer)
    biases = [pair for pair in sequence.bias.items() if pair[1] > -math.inf]
    return {
        **_ALWAYS,
        **_narrowing(sequence.params, answer),
        **penalties,
        "prompt": sequence.prompt_ids + answer,
        "n_predict": count,
        "seed": seed,
        # llama-server adds up the entries for one token.
        "logit_bias": [*biases, *refunds, *((token, False) for token in banned)],
        "n_probs": 0 if sequence.logprobs is None else max(sequence.logprobs, 1),
    }


def _narrowing(params: GenerationParams, answer: list[int]) -> dict[str, Any]:
    if is_greedy(params):
        return {"samplers": ["penalties", "top_k"], "top_k": 1}
    return {
        "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
        "temperature": params.temperature,
        "min_p": params.min_p,
        "top_k": params.top_k,
        "top_p": _top_p(params, answer),
    }


def _top_p(params: GenerationParams, answer: list[int]) -> float:
    since_reset = takewhile(lambda token: token not in params.top_p_reset_ids, reversed(answer))
    decayed = params.top_p * params.top_p_decay ** len(list(since_reset))
    return max(decayed, min(params.top_p_min, params.top_p))


def _top_p_may_change(params: GenerationParams, answer: list[int]) -> bool:
    if params.top_p_decay == 1 or is_greedy(params):
        return False
    if not params.top_p_reset_ids:
        return _top_p(params, answer) > params.top_p_min
    allowed = params.allowed_token_ids
    return not (allowed and set(allowed).issubset(params.top_p_reset_ids))


def _penalties(
    sequence: EngineRequest, answer: list[int]
) -> tuple[dict[str, float], list[tuple[int, float]]]:
    """Return the penalty settings, and biases that cancel what they charge for the prompt.

    llama.cpp penalises the last n tokens, wherever the prompt ends among them.
    """
    params = sequence.params
    window, refunds = 0, []
    if params.presence_penalty:
        window = len(answer)  # This window is right only for the next token.
    elif params.frequency_penalty or params.repetition_penalty != 1:
        window = len(sequence.prompt_ids) + sequence.max_tokens
        if rate := params.frequency_penalty:
            refunds = [(token, n * rate) for token, n in Counter(sequence.prompt_ids).items()]
    settings = {
        "repeat_last_n": window,
        "repeat_penalty": params.repetition_penalty,
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
    }
    return settings, refunds
