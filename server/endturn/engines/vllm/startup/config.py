"""Turn vLLM's arguments into the engine configuration that endturn needs."""

import copy
import os
from pathlib import Path

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from endturn.engines.vllm import private
from endturn.engines.vllm.startup.flags import naming_refusals
from endturn.engines.vllm.startup.weights import refuse_missing_tensors
from endturn.model.weights import check_weight_files

# In any other usage context, vLLM's default batches are far smaller than those of `vllm serve`.
USAGE = UsageContext.OPENAI_API_SERVER

# By default, glibc derives these thresholds from what a process happened to free at start-up. A CPU
# worker may then return its activations to the system after each layer, and fault them in again.
_KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_MMAP_THRESHOLD_": 2**25}

V1_PROCESSORS = [
    "endturn.engines.vllm.processor_v1:BansProcessor",
    "endturn.engines.vllm.processor_v1:NarrowingProcessor",
]
V2_PROCESSORS = ["endturn.engines.vllm.processor_v2:Processor"]


def create_config(args: AsyncEngineArgs, *, headless: bool = False) -> VllmConfig:
    args = copy.deepcopy(args)
    # Our grammars are in xgrammar's EBNF, and other backends end only on the tokenizer's EOS.
    args.structured_outputs_config.backend = "xgrammar"
    # Our grammars cover the reasoning too, while vLLM would wait for the reasoning to end.
    args.structured_outputs_config.enable_in_reasoning = True
    with naming_refusals(vars(args)):
        config = args.create_engine_config(USAGE, headless=headless)
    if config.load_config.load_format in ("auto", "safetensors"):
        refuse_missing_tensors(config.model_config, check_weight_files(Path(args.model)))
    if current_platform.is_cpu():
        for name, size in _KEEP_HEAP.items():
            os.environ.setdefault(name, str(size))
    if ours := our_processors(config):
        config.model_config.logits_processors = [*(args.logits_processors or ()), *ours]
    if meter := private.load("grammar_meter", "a grammar that turns slow is not ended"):
        meter.install(config)
    return config


def our_processors(config: VllmConfig) -> list[str]:
    """Return the import paths of our logits processors that this engine can run.

    Under speculative decoding a request has several rows of logits, and ours expect one. A
    diffusion model has its own sampler, which runs no processors.
    """
    model = config.model_config
    if config.speculative_config or model.is_diffusion or model.runner_type != "generate":
        return []
    if not getattr(config, "use_v2_model_runner", True):
        return V1_PROCESSORS
    instead = "the parameters that need endturn's logits processor are refused"
    return V2_PROCESSORS if private.load("sampler_state", instead) else []
