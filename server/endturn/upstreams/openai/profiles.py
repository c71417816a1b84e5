"""The fields that an upstream is known to apply. Most accept many more, and silently drop them."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from endturn.core.errors import SetupError

OPENAI_PARAMS = frozenset(
    {
        *("max_tokens", "temperature", "top_p", "seed", "n", "stop"),
        *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
        *("echo", "exclude_input_from_output", "suffix"),
    }
)
# vLLM also has beam search and prompt_logprobs, but not in a stream, which is how we read it.
VLLM_PARAMS = OPENAI_PARAMS | {
    *("min_tokens", "min_p", "top_k", "repetition_penalty"),
    *("bad", "allowed_token_ids", "structured_outputs"),
    *("stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("add_special_tokens", "truncate_prompt_tokens", "cache_salt", "return_token_ids"),
    *("thinking_token_budget", "repetition_detection"),
}
_OPENAI_FEATURES = frozenset(
    {"response_format", "tool_choice", "parallel_tool_calls", "strict", "reasoning_effort"}
)
_VLLM_FEATURES = _OPENAI_FEATURES | {
    *("chat_template_kwargs", "enable_thinking", "reasoning"),
    *("add_generation_prompt", "continue_final_message"),
}
# A report could name any parameter, but we can write and read back only these.
_REPORTABLE = VLLM_PARAMS | {"no_repeat_ngram_size"}


@dataclass(frozen=True, slots=True)
class Profile:
    params: frozenset[str]
    features: frozenset[str]
    chat_limit: str = "max_tokens"
    """The upstream's name for `max_tokens` in a chat."""


PROFILES = {
    "openai": Profile(
        OPENAI_PARAMS, _OPENAI_FEATURES | {"hints", "tool_choice_none"}, "max_completion_tokens"
    ),
    # Under "none", vLLM shows the tools and lets the model write a call into its answer.
    "vllm": Profile(VLLM_PARAMS, _VLLM_FEATURES),
}


class _Finding(BaseModel):
    verdict: str


class _Report(BaseModel):
    version: int
    parameters: dict[str, _Finding]


def load_profile(name: str) -> Profile:
    """Return the profile of a known kind of server, or of a saved `endturn check --json` report."""
    if name in PROFILES:
        return PROFILES[name]
    advice = f"Give {', '.join(PROFILES)} or a file saved from 'endturn check --json'."
    try:
        report = _Report.model_validate_json(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise SetupError(f"--upstream: cannot read '{name}': {error.strerror}. {advice}") from None
    except ValidationError:
        raise SetupError(f"--upstream: '{name}' is not a report. {advice}") from None
    if report.version != 1:
        raise SetupError(f"--upstream: '{name}' has version {report.version}, not 1. {advice}")
    working = frozenset(key for key, found in report.parameters.items() if found.verdict == "works")
    features = working & {"response_format"}
    if "max_completion_tokens" in working:
        return Profile(working & _REPORTABLE | {"max_tokens"}, features, "max_completion_tokens")
    return Profile(working & _REPORTABLE, features)
