"""Chooses the fastest way to run a model that still gives the logits of the plain path.

Rules first exclude what the fast path was not written for, because features such as sparse
attention show only in long sequences. A short trial then catches what the rules miss.
"""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from endturn.core.errors import SetupError, first_line
from endturn.engines.transformers.cpu.fused import fuse_layers
from endturn.engines.transformers.cpu.linear import pack_linear_layers
from endturn.engines.transformers.paths.batch import DecodeBatch, SoloSequence
from endturn.engines.transformers.paths.forward import takes, varying_rope_types
from endturn.engines.transformers.paths.plain import PlainSequence

log = logging.getLogger(__name__)

ForwardPath = Literal["fast", "plain", "serial"]

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# These are names because older releases have no DummyLayer, the cache of a layer that shares
# another's KV.
_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_DESCRIPTIONS: dict[ForwardPath, str] = {
    "fast": "batching, prefix reuse and chunked prefill",
    "plain": "no batching or prefix reuse",
    "serial": "one sequence at a time",
}
# The trial uses real words, since a trained model magnifies rounding errors on nonsense.
TRIAL_TEXT = "The old ferry left the harbour at six in the morning"
_TRIAL_TOKENS = 8
_SHARED_TOKENS = 3
_TRIAL_WINDOW = 4


def choose_path(
    load: Callable[[], PreTrainedModel], trial_ids: list[int]
) -> tuple[PreTrainedModel, ForwardPath]:
    """Load and optimize the model, and return it with the fastest path that passes the trial."""
    model = load()
    trial = _Trial(model, trial_ids)
    packed = pack_linear_layers(model)
    path, reason = _fastest(model, trial)
    if packed and path == "serial":
        # Even the plain path failed. Packing may be the cause, and only a reload undoes it.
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


def _fastest(model: PreTrainedModel, trial: "_Trial") -> tuple[ForwardPath, str | None]:
    reason = _why_not_fast(model, trial.cache) or trial.check_batched(model)
    if reason is None:
        return "fast", None
    if fault := trial.check_interleaved(model):
        return "serial", fault
    return "plain", reason


def _fuse(model: PreTrainedModel, trial: "_Trial") -> None:
    if not (layers := fuse_layers(model)):
        return
    if fault := trial.check_batched(model):
        log.info("The model's layers are not fused, because %s.", fault)
        for layer in layers:
            del layer.forward
    else:
        log.info("%d of the model's layers are fused.", len(layers))


def _why_not_fast(model: PreTrainedModel, cache: Any) -> str | None:
    """Return why the fast path cannot run this model, or None.

    That path moves keys and values between columns, and assumes that they are the whole state.
    """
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
    """Compares ways of running a model with the unmodified model, on a few tokens.

    Each check returns what went wrong, or None.
    """

    def __init__(self, model: PreTrainedModel, ids: list[int]) -> None:
        *self._prompt, self._last = ((ids or [0]) * _TRIAL_TOKENS)[:_TRIAL_TOKENS]
        try:
            with torch.inference_mode(), _narrow_window(model):
                sequence = PlainSequence(model)
                prefill = sequence.feed(self._prompt, all_logits=True)
                self._expected = torch.cat([prefill, sequence.feed([self._last])]).float()
        except Exception as error:
            raise SetupError(f"transformers cannot run this model: {first_line(error)}") from error
        self.cache = sequence.cache
        """The cache that the model made for itself."""

    def check_batched(self, model: PreTrainedModel) -> str | None:
        return self._check(model, self._batched, "in a batch")

    def check_interleaved(self, model: PreTrainedModel) -> str | None:
        return self._check(model, self._interleaved, "beside another sequence")

    def _check(
        self, model: PreTrainedModel, run: Callable[[PreTrainedModel], Tensor], how: str
    ) -> str | None:
        try:
            with torch.inference_mode(), _narrow_window(model):
                errors = (run(model).float() - self._expected).square().mean(dim=-1).sqrt()
        except Exception as error:
            return f"a trial {how} failed ({first_line(error)})"
        # Rounding may spoil about half of the digits that the dtype has.
        tolerance = 3 * torch.finfo(model.dtype).eps ** 0.5 * self._expected.std(dim=-1)
        return None if (errors <= tolerance).all() else f"a trial {how} gave different logits"

    def _batched(self, model: PreTrainedModel) -> Tensor:
        """Prefill the prompt in two chunks, then decode it in a batch with its padded prefix."""
        solo = SoloSequence(model, [])
        head = solo.feed(self._prompt[:_SHARED_TOKENS], all_logits=True)
        start = solo.key_values()
        solo = SoloSequence(model, start)
        tail = solo.feed(self._prompt[_SHARED_TOKENS:], all_logits=True)
        batch = DecodeBatch(model)
        batch.extend([start, solo.key_values()])
        step = batch.step([self._prompt[_SHARED_TOKENS], self._last])
        return torch.cat([head, step[:1], tail[1:], step[1:]])

    def _interleaved(self, model: PreTrainedModel) -> Tensor:
        """Alternate two sequences, which a model that keeps state in its modules mixes up."""
        sequence = PlainSequence(model)
        prefill = sequence.feed(self._prompt, all_logits=True)
        PlainSequence(model).feed([self._last] * _SHARED_TOKENS)
        return torch.cat([prefill, sequence.feed([self._last])])


@contextmanager
def _narrow_window(model: PreTrainedModel) -> Iterator[None]:
    """Shrink the sliding window, so that the trial's few tokens cross it.

    Without `layer_types`, a model may enforce the window in its own cache and not in its mask.
    """
    config = model.config.get_text_config()
    window = vars(config).get("sliding_window")
    if not window or getattr(config, "layer_types", None):
        yield
        return
    config.sliding_window = _TRIAL_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window
