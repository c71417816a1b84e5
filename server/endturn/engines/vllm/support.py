"""The parameters that the vLLM engine can apply. This imports no vllm, so the docs can read it."""

from typing import Any

_BIAS = {"logit_bias": {0: 1.0}}

NATIVE: dict[str, dict[str, Any]] = {
    "allowed_token_ids": {"allowed_token_ids": [0]},
    "bad": _BIAS,  # This covers only words of one token.
    "bad_token_ids": _BIAS,
    "embedding_bias": _BIAS,
    "frequency_penalty": {"frequency_penalty": 1.0},
    "logit_bias": _BIAS,
    "logprob_token_ids": {"logprob_token_ids": [0]},
    "logprobs": {"logprobs": 0},
    "min_p": {"min_p": 0.5},
    "min_tokens": {"min_tokens": 1},
    "presence_penalty": {"presence_penalty": 1.0},
    "prompt_logprobs": {"prompt_logprobs": 0},
    "repetition_penalty": {"repetition_penalty": 2.0},
    "seed": {"seed": 1},
    "temperature": {"temperature": 0.5},
    "top_k": {"top_k": 2},
    "top_logprobs": {"logprobs": 1},
    "top_p": {"top_p": 0.5},
}
"""vLLM's own parameters, each with sample arguments to test whether a running engine takes it."""
ALWAYS = {"cache_salt", "repetition_detection", "structured_outputs", "vllm_xargs"}
OF_OUR_PROCESSOR = {"no_repeat_ngram_size", "top_p_decay", "top_p_min", "top_p_reset_ids"}
GIVEN_FLAGS = {"ec_transfer_params", "kv_transfer_params", "mm_processor_kwargs", "priority"}
NOT_IN_DIFFUSION = {
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("allowed_token_ids", "bad", "bad_token_ids", "embedding_bias", "logit_bias"),
    *("min_p", "min_tokens", "seed", "structured_outputs"),
}
"""A diffusion model has a sampler of its own. vLLM drops the penalties, and refuses the rest."""
