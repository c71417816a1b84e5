"""Hands banned words to vLLM as token ids, for an engine that runs without our logits processor.

vLLM's public `bad_words` takes text. It skips a word's form with a leading space if that form has
a different number of tokens, so the word could still be written.
"""

from vllm import envs
from vllm.sampling_params import SamplingParams

from endturn.core.errors import RequestError
from endturn.engines.base import EngineRequest
from endturn.engines.logits import NEVER
from endturn.engines.vllm.private import expect_attributes
from endturn.engines.vllm.sampling import BANS_KEY

_LIMITS = {"VLLM_MAX_NUM_BAD_WORDS": "spellings", "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": "tokens"}


def check() -> None:
    expect_attributes(SamplingParams, "_bad_words_token_ids", "bad_words_token_ids")
    for variable in _LIMITS:
        getattr(envs, variable)


def hand_over(sequence: EngineRequest, params: SamplingParams) -> None:
    """Move the sequence's banned runs from our processor's settings to vLLM's own."""
    _check_limits(sequence)
    _check_something_is_left(sequence)
    del params.extra_args[BANS_KEY]
    params._bad_words_token_ids = [list(run) for run in sequence.banned_runs]


def _check_limits(sequence: EngineRequest) -> None:
    """Refuse more words than the sampler's buffers hold, since they would kill the engine."""
    runs = sequence.banned_runs
    counts = {"spellings": len(runs), "tokens": sum(map(len, runs))}
    for variable, unit in _LIMITS.items():
        if counts[unit] > (limit := getattr(envs, variable)):
            raise RequestError(
                "bad",
                f"the words of several tokens make {counts[unit]} {unit} with and without a "
                f"leading space, and this server's limit is {limit}. Send fewer, or raise "
                f"{variable} on the server.",
            )


def _check_something_is_left(sequence: EngineRequest) -> None:
    """Refuse bans that could cover every allowed token. vLLM would then pick a forbidden one."""
    params = sequence.params
    at_risk = {run[-1] for run in sequence.banned_runs}
    at_risk.update(token for token, bias in sequence.bias.items() if bias == NEVER)
    at_risk.update(sequence.stop_ids if params.min_tokens else ())
    if params.allowed_token_ids and at_risk.issuperset(params.allowed_token_ids):
        reason = "the words could ban every one of allowed_token_ids. Allow another token."
        raise RequestError("bad", reason)
