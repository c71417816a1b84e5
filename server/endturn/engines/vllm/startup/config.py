"""vLLM's arguments, turned into the engine configuration that endturn needs."""

import copy
import os
from pathlib import Path

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from endturn.core.errors import SetupError
from endturn.engines.vllm import private
from endturn.engines.vllm.startup.flags import naming_refusals
from endturn.engines.vllm.startup.task import refuse_unasked_pooling
from endturn.engines.vllm.startup.weights import refuse_missing_tensors
from endturn.model.weights import check_weight_files

# Any other context gets batches a fraction of the size that `vllm serve` runs.
USAGE = UsageContext.OPENAI_API_SERVER

# Left alone, glibc sets these from what a process happened to free at start-up. A CPU worker may
# then give its activations back after each layer, and fault them in again.
_KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_MMAP_THRESHOLD_": 2**25}

V1_PROCESSORS = [
    "endturn.engines.vllm.processor_v1:BansProcessor",
    "endturn.engines.vllm.processor_v1:NarrowingProcessor",
]
V2_PROCESSORS = ["endturn.engines.vllm.processor_v2:Processor"]


def create_config(args: AsyncEngineArgs) -> VllmConfig:
    args = copy.deepcopy(args)
    # The other backends end a grammar on the tokenizer's EOS alone, and would run on.
    if args.structured_outputs_config.backend not in ("auto", "xgrammar"):
        raise SetupError("--structured-outputs-config: endturn supports only the xgrammar backend.")
    args.structured_outputs_config.backend = "xgrammar"
    # Our grammars cover the thought too. Given a reasoning parser, vLLM would wait for it to end.
    args.structured_outputs_config.enable_in_reasoning = True
    with naming_refusals(vars(args)):
        config = args.create_engine_config(USAGE)
    refuse_unasked_pooling(args, config)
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
    """Name the logits processors of ours that this engine can run.

    Under speculative decoding a request has several rows of logits, and ours expect one. A
    diffusion model has a sampler of its own, which runs none.
    """
    model = config.model_config
    if config.speculative_config or model.is_diffusion or model.runner_type != "generate":
        return []
    if not getattr(config, "use_v2_model_runner", True):
        return V1_PROCESSORS
    instead = "the parameters that need endturn's logits processor are refused"
    return V2_PROCESSORS if private.load("sampler_state", instead) else []
