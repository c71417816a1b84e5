"""Fields that change the answer on other servers or routes. Clients bring them along.

Any field that is not here is served and named, so only those that matter are listed.
"""

from collections.abc import Mapping
from typing import Any

from endturn.dialects.fields.lacking import Lacking


def _of(owner: str, fields: Mapping[str, Any], use: Mapping[str, str]) -> dict[str, Lacking]:
    """`fields` have their neutral values, and those in `use` have our counterpart."""
    return {
        name: Lacking(
            f"It is {owner}." + (f" Use {use[name]}." if name in use else ""), fields.get(name)
        )
        for name in (*fields, *use)
    }


_LLAMA_CPP = _of(
    "llama.cpp's",
    {
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
        **dict.fromkeys(("n_probs", "n_indent", "min_keep", "t_max_predict_ms"), 0),
        **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty", "n_cmpl"), 1),
        **dict.fromkeys(("n_predict", "top_n_sigma", "repeat_last_n", "adaptive_target"), -1),
        **dict.fromkeys(("samplers", "grammar_triggers", "post_sampling_probs", "response_fields")),
        **dict.fromkeys(("input_prefix", "input_suffix", "input_extra", "image_data")),
        "reasoning_format": "auto",
        "parse_special": True,
        "embd_normalize": 2,
    },
    {
        "embd_normalize": "use_activation",
        "grammar": "structured_outputs.grammar",
        "json_schema": "response_format",
        "lora": "the adapter's name as model",
        "n_cmpl": "n",
        "n_predict": "max_tokens",
        "n_probs": "top_logprobs",
        "repeat_penalty": "repetition_penalty",
        "return_tokens": "return_token_ids",
    },
)
_SGLANG = _of(
    "SGLang's",
    {
        **dict.fromkeys(("custom_logit_processor", "custom_params", "session_params")),
        **dict.fromkeys(("stop_regex", "return_hidden_states", "return_routed_experts")),
        **dict.fromkeys(("sampling_params", "input_embeds")),
        "min_new_tokens": 0,
        "separate_reasoning": True,
    },
    {
        "ebnf": "structured_outputs.grammar",
        "input_ids": "token ids as the prompt of /v1/completions",
        "lora_path": "the adapter's name as model",
        "min_new_tokens": "min_tokens",
        "no_stop_trim": "include_stop_str_in_output",
        "regex": "structured_outputs.regex",
        "return_logprob": "logprobs",
        "sampling_seed": "seed",
        "structural_tag": "structured_outputs.structural_tag",
        "top_logprobs_num": "top_logprobs",
    },
)
# Its sampling fields are all declared as parameters. These are its server's.
_TENSORRT_LLM = _of(
    "TensorRT-LLM's",
    {**dict.fromkeys(("disaggregated_params", "prompt_token_ids")), "prompt_ignore_length": 0},
    {"lora_request": "the adapter's name as model"},
)
_ACTIVATIONS = ("normalize", "activation", "softmax")
_EARLIER_VLLM = _of(
    "from an earlier vLLM",
    {
        **dict.fromkeys(("logits_processors", "guided_whitespace_pattern")),
        **dict.fromkeys(_ACTIVATIONS, True),
    },
    {
        **{
            f"guided_{k}": f"structured_outputs.{k}" for k in ("json", "regex", "choice", "grammar")
        },
        **dict.fromkeys(_ACTIVATIONS, "use_activation"),
    },
)
_CHAT_SWITCHES = ("add_generation_prompt", "enable_thinking", "parallel_tool_calls")
WITHOUT_A_CHAT: Mapping[str, Lacking] = dict.fromkeys(
    _CHAT_SWITCHES, Lacking("it applies to a chat.", matters=False, on_by_default=True)
)
"""For a route that takes plain text, whose answer these switches could not change."""
# Each is looked up only on a route that lacks it.
_OTHER_ROUTES = {
    **_of(
        "for /v1/chat/completions",
        {
            **dict.fromkeys(("messages", "tools", "functions", "function_call", "audio")),
            **dict.fromkeys(("continue_final_message", "documents", "chat_template_kwargs")),
            **dict.fromkeys(_CHAT_SWITCHES, True),
            "modalities": ["text"],
            "response_format": {"type": "text"},
            "tool_choice": "auto",
        },
        {},
    ),
    **_of("for /v1/completions", dict.fromkeys(("prompt", "suffix")), {}),
    **_of(
        "for /v1/responses",
        dict.fromkeys(
            (
                *("input", "instructions", "text", "max_output_tokens"),
                *("previous_response_id", "conversation"),
            )
        ),
        {},
    ),
    **_of(
        "for /v1/messages",
        dict.fromkeys(("system", "stop_sequences", "output_config", "output_format")),
        {},
    ),
}
FOREIGN: Mapping[str, Lacking] = {
    **_LLAMA_CPP,
    **_SGLANG,
    **_TENSORRT_LLM,
    **_EARLIER_VLLM,
    **_OTHER_ROUTES,
}
