"""Estimate what each of several models needs of a GPU, and divide the memory among them."""

import logging
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
    on_demand: bool = False
    """Whether the model has an idle timeout, and so can take turns with others."""
    is_kept: bool = False
    """Whether the server has the model already, and so cannot give it another share."""


class Placement(NamedTuple):
    """A model's options with its share of memory, and the fraction that it takes of each device."""

    options: ModelOptions
    room: Mapping[int, float]


def share_memory(
    new: Sequence[ModelOptions],
    kept: Sequence[ModelOptions] = (),
    leaving: Sequence[ModelOptions] = (),
    most_loaded: int | None = None,
) -> list[Placement]:
    """Place all the models, in the order given. Only the `new` ones' options can change.

    Each vLLM model that shares a GPU gets a --gpu-memory-utilization. Without one, each engine
    would take nearly all of the GPU, and the second would fail.
    """
    models = [*new, *kept, *leaving]
    placed = [Placement(options, {}) for options in models]
    engines = {}
    for i, options in enumerate(models):
        if options.engine not in REMOTE_ENGINES:
            with about_model(options.model):
                engines[i] = choose_engine(options)
    on_torch = {i: engine for i, engine in engines.items() if engine != "llamacpp"}
    if len(on_torch) < 2:
        return placed
    if not (sizes := _gpu_sizes()):
        sizes = {0: psutil.virtual_memory().total}
        # vLLM's CPU backend takes the same share of main memory, unless this sizes its cache.
        takes_share = not os.environ.get("VLLM_CPU_KVCACHE_SPACE")
        for i, engine in [*on_torch.items()]:
            if not (engine == "vllm" and takes_share):
                del on_torch[i]
                if any(options.idle_timeout for options in models):
                    room = {0: _share_of_main_memory(models[i], engine, sizes[0])}
                    placed[i] = Placement(models[i], room)
    claims = {}
    for i, engine in on_torch.items():
        with about_model(models[i].model):
            claims[i] = (_claim if i < len(new) else _kept_claim)(models[i], engine)
            for device in set(claims[i].devices) - sizes.keys():
                raise SetupError(f"it needs GPU {device}, and the last one is {max(sizes)}.")
    users = Counter(device for claim in claims.values() for device in claim.devices)
    gone = {i for i in claims if i >= len(new) + len(kept)}
    for i, share in divide_in_turns(claims, gone, sizes, most_loaded).items():
        claim, options = claims[i], models[i]
        is_open = engines[i] == "vllm" and not (claim.share or claim.is_kept)
        if is_open and any(users[device] > 1 for device in claim.devices):
            log.info("'%s' gets --gpu-memory-utilization %g.", claim.name, share)
            flags = [*options.engine_flags, f"--gpu-memory-utilization={share}"]
            options = replace(options, engine_flags=flags)
        placed[i] = Placement(options, dict.fromkeys(claim.devices, share))
    return placed


def check_given_shares(models: Iterable[ModelOptions]) -> None:
    """Check that the shares given to these vLLM models fit, with no checkpoint and no GPU."""
    claims = [_placed(options, _vllm_flags(options)) for options in models]
    given = {i: claim for i, claim in enumerate(claims) if claim.share}
    divide_in_turns(given, (), {device: 1 for claim in claims for device in claim.devices}, None)


def divide_in_turns(
    claims: Mapping[int, Claim],
    leaving: Collection[int],
    sizes: Mapping[int, int],
    most_loaded: int | None,
) -> dict[int, float]:
    """Like `divide`, for models that need not all be loaded at once.

    A model that loads on demand is grouped with those that stay loaded, and with the largest others
    that still fit. Each model gets the smallest share that any of its groups gives it.
    """
    least = {i: _least_share(claim, sizes) for i, claim in claims.items()}
    staying = [i for i in claims if i not in leaving and not claims[i].on_demand]
    taking_turns = [i for i in claims if i not in leaving and claims[i].on_demand]

    def fits(group: Sequence[int]) -> bool:
        sums = (sum(least[i] for i in group if d in claims[i].devices) for d in sizes)
        return max(sums) <= 1 + _ROUNDING and len(group) - len(staying) <= (most_loaded or math.inf)

    groups = [staying]
    for first in taking_turns:
        groups.append(group := [*staying, first])
        for other in sorted(taking_turns, key=least.__getitem__, reverse=True):
            if other != first and fits([*group, other]):
                group.append(other)
    if not all(claims[i].is_kept for i in staying):  # They start before the old ones stop.
        groups.append([*staying, *(i for i in leaving if not claims[i].on_demand)])
    found: dict[int, list[float]] = {i: [] for i in claims}
    for group in groups:
        if not all(claims[i].is_kept for i in group):
            for i, share in zip(group, divide([claims[i] for i in group], sizes), strict=True):
                found[i].append(share)
    return {i: min(shares, default=least[i]) for i, shares in found.items()}


def divide(claims: Sequence[Claim], sizes: Mapping[int, int]) -> list[float]:
    """Return the fraction of its devices that each claim gets. `sizes` has each device's bytes."""
    least = [_least_share(claim, sizes) for claim in claims]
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


def _least_share(claim: Claim, sizes: Mapping[int, int]) -> float:
    return claim.share or _round_up(claim.need / min(sizes[device] for device in claim.devices))


def _check_sum(device: int, shares: Sequence[tuple[Claim, float]]) -> None:
    """Refuse shares that exceed a device. A lone model passes, since its engine measures better."""
    total = sum(share for _, share in shares)
    if len(shares) == 1 or total <= 1 + _ROUNDING:
        return
    terms = " + ".join(
        f"{share:g} for '{claim.name}' ({_explain_share(claim)})" for claim, share in shares
    )
    shorten = "lower a --max-model-len, " if any(c.context_cache for c, _ in shares) else ""
    turns = " Models with an --idle-timeout take turns."
    if any(claim.is_kept for claim, _ in shares):
        turns = (
            " A model keeps its share until it is closed, and is closed only after its replacement "
            "has started. With an --idle-timeout, a new model waits for the room instead."
        )
    raise SetupError(
        f"The models on GPU {device} need {round(total, 6):g} of its memory: {terms}. "
        f"Move one with --devices, {shorten}or give each a --gpu-memory-utilization that fits."
        + turns
    )


def _explain_share(claim: Claim) -> str:
    if claim.is_kept:
        return "served now"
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


def _kept_claim(options: ModelOptions, engine: str) -> Claim:
    """Return what a model takes that was placed before. Its checkpoint may be gone by now."""
    claim = _placed(options, _vllm_flags(options) if engine == "vllm" else {})
    fills_cache = not options.kv_cache_memory_bytes
    with suppress(SetupError):
        claim = _claim(options, engine)
        fills_cache = claim.grows or claim.context_cache > 0
    # Without a share, vLLM fills its default one with cache, and starts only if that much is free.
    takes_all = engine == "vllm" and (fills_cache or claim.on_demand)
    share = claim.share or (_USABLE if takes_all else None)
    return replace(claim, share=share, grows=False, context_cache=0, is_kept=True)


def _share_of_main_memory(options: ModelOptions, engine: str, size: int) -> float:
    """Estimate a model's part of main memory. This decides turns, and never refuses a model."""
    with suppress(SetupError, ValueError):
        if engine == "vllm":
            cache = int(float(os.environ["VLLM_CPU_KVCACHE_SPACE"]) * GIB)
            options = replace(options, kv_cache_memory_bytes=options.kv_cache_memory_bytes or cache)
        claim = _claim(options, engine)
        # The transformers engine has no process of its own, and here no CUDA context.
        return claim.share or (claim.need - (0 if engine == "vllm" else _OVERHEAD)) / size
    return 0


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
    share, on_demand = flags.get("gpu_memory_utilization"), options.idle_timeout is not None
    return Claim(options.model, tuple(devices), share=share, on_demand=on_demand)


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
