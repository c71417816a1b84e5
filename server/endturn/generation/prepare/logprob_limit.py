"""Count the logprobs that a request could make the server hold, before any of them is computed.

Each logprob takes about 500 bytes of memory until it is written as JSON.
"""

from collections.abc import Sequence

from endturn.core.errors import RequestError
from endturn.core.params import GenerationParams
from endturn.generation.prepare.parameters import beam_width

# This length is assumed without max_tokens. Assuming a long context would refuse every request.
_OPEN_ENDED_TOKENS = 2**15
# Prompt logprobs get a quarter of the limit, since they arrive at once and block the event loop.
_PROMPTS_SHARE = 4


def check_logprobs(
    params: GenerationParams, prompt_lengths: Sequence[int], context_length: int, limit: int
) -> int:
    """Refuse a request that could exceed the limit. Return the longest answer that fits it."""
    sequences = beam_width(params) if params.searches_beams else params.best_of or params.n
    of_prompts = 0
    if (alternatives := prompt_alternatives(params)) is not None:
        of_prompts = sum(prompt_lengths) * sequences * (alternatives + 1)
        if of_prompts > (share := limit // _PROMPTS_SHARE):
            raise RequestError(
                "echo" if params.prompt_logprobs is None else "prompt_logprobs",
                f"that is {of_prompts} prompt logprobs; the limit is {share} (a quarter of "
                "--max-logprobs-per-request). Send fewer prompts, or ask for fewer alternatives.",
                code="limit_exceeded",
            )
    if not (params.logprobs or params.searches_beams):
        return context_length

    listed = len(params.logprob_token_ids) or params.top_logprobs
    each = 1 + max(listed, 2 * sequences if params.searches_beams else 0)
    longest = params.max_tokens
    if longest is None:
        longest = max(_OPEN_ENDED_TOKENS, params.min_tokens)
    tokens = [min(longest, context_length - length) for length in prompt_lengths]
    if (count := of_prompts + sum(tokens) * sequences * each) > limit:
        raise RequestError(
            "logprobs" if params.logprobs else "max_tokens",
            f"{len(tokens) * sequences} sequences of up to {max(tokens)} tokens, with {each} "
            f"logprobs a token, could make {count}; the limit is {limit} "
            "(--max-logprobs-per-request). Lower max_tokens, n or top_logprobs.",
            code="limit_exceeded",
        )
    if params.max_tokens is not None:
        return context_length
    return max(longest, (limit - of_prompts) // (len(tokens) * sequences * each))


def prompt_alternatives(params: GenerationParams) -> int | None:
    """Return the number of alternatives for each prompt token, or None for no prompt logprobs."""
    echoed = params.top_logprobs if params.echo and params.logprobs else None
    return max((k for k in (params.prompt_logprobs, echoed) if k is not None), default=None)
