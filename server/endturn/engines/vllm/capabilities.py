"""What a running vLLM engine can do, which depends on its release, its flags and its model."""

from types import ModuleType

import vllm
from vllm.config import ParallelConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.core.params import GenerationParams
from endturn.engines.base import Capabilities, Conflict, no_conflict
from endturn.engines.logits import GREEDY_TEMPERATURE, is_greedy
from endturn.engines.vllm import private
from endturn.engines.vllm.balancer import RankTable
from endturn.engines.vllm.media import media_support
from endturn.engines.vllm.sampling import LOWEST_TEMPERATURE
from endturn.engines.vllm.startup.config import our_processors
from endturn.engines.vllm.support import ALWAYS, NATIVE, NOT_IN_DIFFUSION, OF_OUR_PROCESSOR


def capabilities_of(llm: AsyncLLM, adapters: tuple[str, ...]) -> Capabilities:
    config, model = llm.vllm_config, llm.model_config
    media = media_support(model, llm.renderer)
    switched_on = {
        "ec_transfer_params": config.ec_transfer_config is not None,
        "kv_transfer_params": config.kv_transfer_config is not None,
        "mm_processor_kwargs": bool(media.limits),
        "priority": config.scheduler_config.policy == "priority",
    }
    params = ALWAYS | _native(llm) | {name for name, is_on in switched_on.items() if is_on}
    if not _scores_chosen_tokens(config):
        params -= {"logprob_token_ids"}
    if our_processors(config):
        params |= OF_OUR_PROCESSOR
    elif not native_bans(config):
        params -= {"bad"}
    if model.is_diffusion:
        params -= NOT_IN_DIFFUSION
        # A checkpoint's own schedule of temperatures replaces the request's temperature.
        if "t_max" in model.try_get_generation_config():
            params -= {"temperature"}
    conflict_in = no_conflict if params >= OF_OUR_PROCESSOR else _temperature_too_low
    reasoning = config.reasoning_config
    return Capabilities(
        frozenset(params),
        model.max_model_len,
        media,
        adapters,
        conflict_in,
        reasoning_ending=reasoning.reasoning_end_str if reasoning else "",
        max_sequences=config.scheduler_config.max_num_seqs * _ranks(config.parallel_config),
        is_matryoshka=bool(model.is_matryoshka),
        takes_routing=True,
    )


def native_bans(config: VllmConfig) -> ModuleType | None:
    """Return the module that makes vLLM ban words of several tokens, if our processor cannot."""
    return None if our_processors(config) else private.load("bad_words", "bad_words is refused")


def rank_table(config: VllmConfig, front_ends: int = 1) -> RankTable | None:
    """Return the table for balancing this server's ranks, unless there is no cache to stay with."""
    ranks = _ranks(config.parallel_config)
    generates = config.model_config.runner_type == "generate"
    is_fixed = not config.parallel_config.enable_elastic_ep  # The table cannot be resized.
    if ranks > 1 and is_fixed and generates and config.cache_config.enable_prefix_caching:
        return RankTable(ranks, front_ends)
    return None


def _ranks(parallel: ParallelConfig) -> int:
    """Count the data-parallel ranks that this server feeds. Each runs `max_num_seqs` sequences."""
    is_local = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    return int(parallel.data_parallel_size_local if is_local else parallel.data_parallel_size)


def _scores_chosen_tokens(config: VllmConfig) -> bool:
    """Whether vLLM applies `logprob_token_ids` to every token, and to that request alone."""
    # The V1 runner would replace the likeliest tokens of every other request in the batch.
    if not getattr(config, "use_v2_model_runner", True):
        return False
    # Older releases leave it out when they verify a draft.
    return not config.speculative_config or vllm.__version_tuple__[:2] >= (0, 36)


def _temperature_too_low(params: GenerationParams) -> Conflict | None:
    """Object to a temperature that vLLM would silently raise, unless our processor runs."""
    if params.temperature >= LOWEST_TEMPERATURE or is_greedy(params):
        return None
    reason = f"on this server it cannot be between {GREEDY_TEMPERATURE} and {LOWEST_TEMPERATURE}."
    return Conflict(("temperature",), reason, {"temperature": LOWEST_TEMPERATURE})


def _native(llm: AsyncLLM) -> set[str]:
    """Return those of vLLM's own parameters that this configuration accepts."""
    checks = private.load("request_checks", "vLLM will refuse parameters only as they come")
    return {
        name
        for name, sample in NATIVE.items()
        if not (checks and checks.would_refuse(llm, SamplingParams(**sample)))
    }
