"""Choose the fastest way to run a model that gives the logits of the plain one.

Rules admit only what the fast path was written for, because sparse attention and the like show
only in long sequences. A short trial then catches what no rule foresaw.
"""

import gc
import logging
from collections.abc import Callable
from typing import Any, Literal

from transformers import DynamicCache, PreTrainedModel

from endturn.engines.transformers.cpu.fused import fuse_layers, unfuse_layers
from endturn.engines.transformers.cpu.linear import pack_linear_layers
from endturn.engines.transformers.paths.forward import takes
from endturn.engines.transformers.paths.rope import varying_rope_types
from endturn.engines.transformers.paths.trial import Trial

log = logging.getLogger(__name__)

Path = Literal["fast", "plain", "serial"]

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# By name, since older releases have no DummyLayer. It stands in where a layer shares another's KV.
_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_DESCRIPTIONS: dict[Path, str] = {
    "fast": "batching, prefix reuse and chunked prefill",
    "plain": "no batching or prefix reuse",
    "serial": "one sequence at a time",
}


def choose_path(
    load: Callable[[], PreTrainedModel], trial_ids: list[int]
) -> tuple[PreTrainedModel, Path]:
    model = load()
    trial = Trial(model, trial_ids)
    packed = pack_linear_layers(model)
    path, reason = _fastest(model, trial)
    if packed and path == "serial":
        # Even the plain path went wrong, which packing may have caused. It cannot be undone.
        log.info("Loading the model again without packed linear layers: %s.", reason)
        del model
        gc.collect()
        model = load()
        path, reason = _fastest(model, trial)
    elif packed and path == "fast":
        _fuse(model, trial)
    because = f", because {reason}" if reason else ""
    log.info("The model takes the %s path (%s)%s.", path, _DESCRIPTIONS[path], because)
    return model, path


def _fastest(model: PreTrainedModel, trial: Trial) -> tuple[Path, str | None]:
    objection = _objection(model, trial.cache) or trial.check_batched(model)
    if objection is None:
        return "fast", None
    if fault := trial.check_interleaved(model):
        return "serial", fault
    return "plain", objection


def _fuse(model: PreTrainedModel, trial: Trial) -> None:
    if not (layers := fuse_layers(model)):
        return
    if fault := trial.check_batched(model):
        log.info("The model's layers are not fused, because %s.", fault)
        unfuse_layers(layers)
    else:
        log.info("%d of the model's layers are fused.", len(layers))


def _objection(model: PreTrainedModel, cache: Any) -> str | None:
    """The fast path moves keys and values between columns, and takes them for the whole state."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := set(layer_types) - _LAYER_TYPES:
        return f"it has {' and '.join(sorted(others))} layers"
    if others := varying_rope_types(model):
        return f"its RoPE ({', '.join(sorted(others))}) may change with a sequence's length"
    if (
        type(cache) is not DynamicCache
        or not {type(layer).__name__ for layer in cache.layers} <= _CACHE_LAYERS
        or getattr(model, "_is_stateful", False)
    ):
        return "its state is not a plain KV cache"
    if not takes(model, "position_ids"):
        return "it takes no position ids"
    return None
