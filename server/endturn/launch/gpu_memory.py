"""Estimate what each of several models needs of a GPU, and divide the memory among them."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil

from endturn.core.errors import SetupError
from endturn.core.options import REMOTE_ENGINES
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.engines import choose_engine
from endturn.launch.options import ModelOptions, about_model
from endturn.launch.vllm import load_parser_plugin, vllm_arguments
from endturn.model.checkpoint import Checkpoint
from endturn.model.weights import weight_bytes

log = logging.getLogger(__name__)

GIB = 2**30
# vLLM takes this share when it has a GPU to itself. The rest covers what no estimate counts.
_USABLE = 0.92
_ROUNDING = 1e-9
# Besides its weights, a model needs a CUDA context, activations and graphs. These are estimates.
_OVERHEAD, _OVERHEAD_PER_BYTE = 1.5 * GIB, 0.1
_LEAST_CACHE = GIB
_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size")


@dataclass(frozen=True, slots=True)
class Claim:
    """What one model asks of the GPUs that it runs on."""

    name: str
    devices: tuple[int, ...]
    need: int = 0
    """The fewest bytes that the model can run in, on each of its devices."""
    share: float | None = None
    """The operator's own --gpu-memory-utilization, which is never changed."""
    grows: bool = False
    """Whether the model can use spare memory as KV cache."""
    context_cache: int = 0
    """The part of `need` that holds one whole context, and so shrinks with --max-model-len."""


def share_memory(models: Sequence[ModelOptions]) -> list[ModelOptions]:
    """Return the options with a --gpu-memory-utilization for each vLLM model that shares a GPU.

    Without one, each vLLM engine would take nearly all of the GPU, and the second would fail.
    """
    engines = {}
    for i, options in enumerate(models):
        if options.engine not in REMOTE_ENGINES:
            with about_model(options.model):
                engines[i] = choose_engine(options)
    on_torch = {i: engine for i, engine in engines.items() if engine != "llamacpp"}
    if len(on_torch) < 2:
        return list(models)
    if not (sizes := _gpu_sizes()):
        # vLLM's CPU backend takes the same share of main memory, unless this sizes its cache.
        if os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            return list(models)
        on_torch = {i: engine for i, engine in on_torch.items() if engine == "vllm"}
        sizes = {0: psutil.virtual_memory().total}
    claims = {}
    for i, engine in on_torch.items():
        with about_model(models[i].model):
            claims[i] = _claim(models[i], engine)
            for device in set(claims[i].devices) - sizes.keys():
                raise SetupError(f"it needs GPU {device}, and the last one is {max(sizes)}.")
    users = Counter(device for claim in claims.values() for device in claim.devices)
    planned = list(models)
    for (i, claim), share in zip(claims.items(), divide([*claims.values()], sizes), strict=True):
        if engines[i] == "vllm" and not claim.share and any(users[d] > 1 for d in claim.devices):
            log.info("'%s' gets --gpu-memory-utilization %g.", claim.name, share)
            flags = [*models[i].engine_flags, f"--gpu-memory-utilization={share}"]
            planned[i] = replace(models[i], engine_flags=flags)
    return planned


def check_given_shares(models: Iterable[ModelOptions]) -> None:
    """Check that the shares given to these vLLM models fit, with no checkpoint and no GPU."""
    claims = [_placed(options, _vllm_flags(options)) for options in models]
    for device in sorted({device for claim in claims for device in claim.devices}):
        _check_sum(device, [(c, c.share) for c in claims if c.share and device in c.devices])


def divide(claims: Sequence[Claim], sizes: Mapping[int, int]) -> list[float]:
    """Return the fraction of its devices that each claim gets. `sizes` has each device's bytes."""
    least = [
        claim.share or _round_up(claim.need / min(sizes[device] for device in claim.devices))
        for claim in claims
    ]
    room = [math.inf if claim.grows and not claim.share else 0 for claim in claims]
    for device in sorted({device for claim in claims for device in claim.devices}):
        here = [i for i, claim in enumerate(claims) if device in claim.devices]
        _check_sum(device, [(claims[i], least[i]) for i in here])
        spare = max(_USABLE - sum(least[i] for i in here), 0)
        growing = [i for i in here if claims[i].grows and not claims[i].share]
        for i in growing:  # A larger model's cache needs more bytes for each token.
            room[i] = min(room[i], spare * least[i] / sum(least[j] for j in growing))
    return [
        round(share + math.floor(more * 1000) / 1000, 9)
        for share, more in zip(least, room, strict=True)
    ]


def _check_sum(device: int, shares: Sequence[tuple[Claim, float]]) -> None:
    """Refuse shares that exceed a device. A lone model passes, since its engine measures better."""
    total = sum(share for _, share in shares)
    if len(shares) == 1 or total <= 1 + _ROUNDING:
        return
    terms = " + ".join(
        f"{share:g} for '{claim.name}' ({_explain_share(claim)})" for claim, share in shares
    )
    shorten = "lower a --max-model-len, " if any(c.context_cache for c, _ in shares) else ""
    raise SetupError(
        f"The models on GPU {device} need {round(total, 6):g} of its memory: {terms}. "
        f"Move one with --devices, {shorten}or give each a --gpu-memory-utilization that fits."
    )


def _explain_share(claim: Claim) -> str:
    if claim.share:
        return "--gpu-memory-utilization"
    cache = f", with {claim.context_cache / GIB:.1f} of KV cache for one whole context"
    return f"about {claim.need / GIB:.1f} GiB{cache if claim.context_cache else ''}"


def _round_up(share: float) -> float:
    return max(math.ceil(share * 1000), 1) / 1000


def _claim(options: ModelOptions, engine: str) -> Claim:
    load_parser_plugin(options)
    flags = _vllm_flags(options) if engine == "vllm" else {}
    claim = _placed(options, flags)
    if claim.share:
        return claim
    checkpoint = open_checkpoint(replace(options, engine=engine))
    weights = _loaded_bytes(checkpoint, options.dtype) / _shard_count(flags)
    generates, context, cache = checkpoint.task == "generate", 0, options.kv_cache_memory_bytes or 0
    if not cache:
        context = _context_cache(checkpoint, options) if engine == "vllm" else 0
        cache = max(context, _default_cache(engine) if generates else 0)
    need = int(weights * (1 + _OVERHEAD_PER_BYTE) + _OVERHEAD + cache)
    grows = generates and engine == "vllm" and not options.kv_cache_memory_bytes
    return replace(claim, need=need, grows=grows, context_cache=context if cache == context else 0)


def _loaded_bytes(checkpoint: Checkpoint, dtype: str) -> int:
    """Return the size of the loaded weights, which float32 doubles if the files have 16 bits."""
    config = checkpoint.config
    is_half = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    widens = dtype in ("float32", "float") and is_half and "quantization_config" not in config
    return weight_bytes(checkpoint.source, checkpoint.folder) * (2 if widens else 1)


def _context_cache(checkpoint: Checkpoint, options: ModelOptions) -> int:
    """Return the KV cache for one whole context. A decoder needs it even to embed or score."""
    args = vllm_arguments(checkpoint, options)  # This sets variables that vLLM reads on import.
    from endturn.engines.vllm.startup.kv_cache import context_cache_bytes

    return context_cache_bytes(args)


def _default_cache(engine: str) -> int:
    if engine == "vllm":
        return _LEAST_CACHE
    from endturn.engines.transformers.loading import TransformersSettings

    return TransformersSettings().kv_cache_memory_bytes


def _placed(options: ModelOptions, flags: dict[str, Any]) -> Claim:
    count = _shard_count(flags) * (flags.get("data_parallel_size") or 1)
    devices = options.devices or flags.get("device_ids") or range(count)
    if not all(isinstance(device, int) for device in devices):
        raise SetupError("--device-ids: with several models, name GPUs by number, in --devices.")
    return Claim(options.model, tuple(devices), share=flags.get("gpu_memory_utilization"))


def _shard_count(flags: dict[str, Any]) -> int:
    return math.prod(flags.get(name) or 1 for name in _SPLITS)


def _vllm_flags(options: ModelOptions) -> dict[str, Any]:
    """Return the flags that differ from vLLM's defaults, which are not None in every release."""
    if not options.engine_flags:
        return {}
    from endturn.engines.vllm.startup.flags import read_flags

    unset = read_flags([])
    return {k: v for k, v in read_flags(options.engine_flags).items() if v != unset[k]}


def _gpu_sizes() -> dict[int, int]:
    import torch

    count = torch.cuda.device_count()
    return {i: torch.cuda.get_device_properties(i).total_memory for i in range(count)}
