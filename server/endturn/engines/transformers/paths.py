"""Choose the fastest way to run a model that gives the logits of the plain one.

Rules admit only what the fast path was written for, because sparse attention and the like show
only in long sequences. A short trial then catches what no rule foresaw.
"""

import gc
import logging
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from endturn.engines.transformers.batch import Batch, Solo
from endturn.engines.transformers.cpu_linear import pack_linear_layers
from endturn.engines.transformers.forward import takes
from endturn.engines.transformers.plain import Plain
from endturn.engines.transformers.rope import varying_rope_types
from endturn.errors import SetupError, first_line

log = logging.getLogger(__name__)

Path = Literal["fast", "plain", "serial"]

# Real words, since a trained model magnifies rounding errors on nonsense.
TRIAL_TEXT = "The old ferry left the harbour at six in the morning"
_TRIAL_TOKENS = 8
_SHARED_TOKENS = 3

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
    trial = _Trial(model, trial_ids[:_TRIAL_TOKENS])
    packed = pack_linear_layers(model)
    path, reason = _fastest(model, trial)
    if packed and path == "serial":
        # Even the plain path went wrong, which packing may have caused. It cannot be undone.
        log.info("Loading the model again without packed linear layers: %s.", reason)
        del model
        gc.collect()
        model = load()
        path, reason = _fastest(model, trial)
    because = f", because {reason}" if reason else ""
    log.info("The model takes the %s path (%s)%s.", path, _DESCRIPTIONS[path], because)
    return model, path


def _fastest(model: PreTrainedModel, trial: "_Trial") -> tuple[Path, str | None]:
    objection = _objection(model, trial.cache) or trial.fault(model, trial.batched, "in a batch")
    if objection is None:
        return "fast", None
    if fault := trial.fault(model, trial.interleaved, "beside another sequence"):
        return "serial", fault
    return "plain", objection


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


class _Trial:
    """A prompt and one decode step on the untouched model, to repeat in other ways."""

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel, ids: list[int]) -> None:
        self._prompt, self._last = ids[:-1], ids[-1]
        sequence = Plain(model)
        try:
            prefill = sequence.feed(self._prompt, all_logits=True)
            self._expected = torch.cat([prefill, sequence.feed([self._last])]).float()
        except Exception as error:
            raise SetupError(f"transformers cannot run this model: {first_line(error)}") from error
        self.cache = sequence.cache

    @torch.inference_mode()
    def fault(
        self, model: PreTrainedModel, run: Callable[[PreTrainedModel], Tensor], how: str
    ) -> str | None:
        try:
            errors = (run(model).float() - self._expected).square().mean(dim=-1).sqrt()
        except Exception as error:
            return f"a trial {how} failed ({first_line(error)})"
        # Rounding may spoil about half of the digits that the dtype has.
        tolerance = 3 * torch.finfo(model.dtype).eps ** 0.5 * self._expected.std(dim=-1)
        return f"a trial {how} gave other logits" if (errors > tolerance).any() else None

    def batched(self, model: PreTrainedModel) -> Tensor:
        """The prompt in two chunks, then a step beside its own start, which is padded."""
        solo = Solo(model, [])
        head = solo.feed(self._prompt[:_SHARED_TOKENS], all_logits=True)
        start = solo.key_values()
        solo = Solo(model, start)
        tail = solo.feed(self._prompt[_SHARED_TOKENS:], all_logits=True)
        batch = Batch(model)
        batch.extend([start, solo.key_values()])
        step = batch.step([self._prompt[_SHARED_TOKENS], self._last])
        return torch.cat([head, step[:1], tail[1:], step[1:]])

    def interleaved(self, model: PreTrainedModel) -> Tensor:
        """A model that keeps state in its modules mixes up sequences that take turns."""
        sequence = Plain(model)
        prefill = sequence.feed(self._prompt, all_logits=True)
        Plain(model).feed([self._last] * _SHARED_TOKENS)
        return torch.cat([prefill, sequence.feed([self._last])])
