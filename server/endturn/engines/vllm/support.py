"""The parameters that the vLLM engine applies. This imports no vllm, so the docs can read it."""

ALWAYS = {
    "allowed_token_ids",
    "cache_salt",
    "frequency_penalty",
    "logprobs",
    "min_tokens",
    "presence_penalty",
    "prompt_logprobs",
    "repetition_penalty",
    "seed",
    "structured_outputs",
    "temperature",
    "top_k",
    "top_logprobs",
    "top_p",
}
# Under speculative decoding, vLLM cannot apply the first row and our processor is not loaded.
WITHOUT_SPECULATION = {
    *("bad_token_ids", "embedding_bias", "logit_bias", "min_p"),
    *("bad", "no_repeat_ngram_size", "top_p_decay", "top_p_min", "top_p_reset_ids"),
}
