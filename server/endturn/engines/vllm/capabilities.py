"""What a running vLLM engine can do, which depends on its release, its flags and its model."""

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.engines.base import Capabilities
from endturn.engines.vllm import private
from endturn.engines.vllm.startup.config import our_processors
from endturn.engines.vllm.support import ALWAYS, NATIVE, OF_OUR_PROCESSOR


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
    return Capabilities(frozenset(params), model.max_model_len, images, adapters)


def _native(llm: AsyncLLM) -> set[str]:
    checks = private.load("request_checks", "vLLM will refuse parameters only as they come")
    return {
        name
        for name, sample in NATIVE.items()
        if not (checks and checks.would_refuse(llm, SamplingParams(**sample)))
    }
