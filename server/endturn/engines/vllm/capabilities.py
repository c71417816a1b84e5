"""What a running vLLM engine can do, which depends on its release, its flags and its model."""

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.engines.base import Capabilities, Conflict, no_conflict
from endturn.engines.logits import is_greedy
from endturn.engines.vllm import private
from endturn.engines.vllm.sampling import LOWEST_TEMPERATURE
from endturn.engines.vllm.startup.config import our_processors
from endturn.engines.vllm.support import ALWAYS, NATIVE, OF_OUR_PROCESSOR
from endturn.params import GenerationParams


def capabilities_of(llm: AsyncLLM, adapters: tuple[str, ...]) -> Capabilities:
    config, model = llm.vllm_config, llm.model_config
    # --language-model-only and --limit-mm-per-prompt can each take a model's sight.
    images = model.supports_multimodal_inputs and (
        model.multimodal_config.get_limit_per_prompt("image") > 0
    )
    switched_on = {
        "ec_transfer_params": config.ec_transfer_config is not None,
        "kv_transfer_params": config.kv_transfer_config is not None,
        "mm_processor_kwargs": images,
        "priority": config.scheduler_config.policy == "priority",
    }
    params = ALWAYS | _native(llm) | {name for name, is_on in switched_on.items() if is_on}
    if our_processors(config):
        params |= OF_OUR_PROCESSOR
    conflict_in = no_conflict if params >= OF_OUR_PROCESSOR else _too_cold
    return Capabilities(
        frozenset(params),
        model.max_model_len,
        images,
        adapters,
        conflict_in,
        thought_ending=config.reasoning_config.reasoning_end_str if config.reasoning_config else "",
        max_sequences=config.scheduler_config.max_num_seqs,
        is_matryoshka=bool(model.is_matryoshka),
    )


def _too_cold(params: GenerationParams) -> Conflict | None:
    """Without our processor, vLLM would raise the temperature in silence."""
    if params.temperature >= LOWEST_TEMPERATURE or is_greedy(params):
        return None
    reason = f"on this server it must be 0, or at least {LOWEST_TEMPERATURE}."
    return Conflict(("temperature",), reason, {"temperature": LOWEST_TEMPERATURE})


def _native(llm: AsyncLLM) -> set[str]:
    checks = private.load("request_checks", "vLLM will refuse parameters only as they come")
    return {
        name
        for name, sample in NATIVE.items()
        if not (checks and checks.would_refuse(llm, SamplingParams(**sample)))
    }
