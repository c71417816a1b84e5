"""A few tokens through the untouched model, to hold other ways of running it against."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from endturn.core.errors import SetupError, first_line
from endturn.engines.transformers.paths.batch import Batch, Solo
from endturn.engines.transformers.paths.plain import Plain

# Real words, since a trained model magnifies rounding errors on nonsense.
TRIAL_TEXT = "The old ferry left the harbour at six in the morning"
_TOKENS = 8
_SHARED_TOKENS = 3
_WINDOW = 4


class Trial:
    """Each check says what went wrong, or gives None."""

    def __init__(self, model: PreTrainedModel, ids: list[int]) -> None:
        *self._prompt, self._last = ((ids or [0]) * _TOKENS)[:_TOKENS]
        try:
            with torch.inference_mode(), _narrow_window(model):
                sequence = Plain(model)
                prefill = sequence.feed(self._prompt, all_logits=True)
                self._expected = torch.cat([prefill, sequence.feed([self._last])]).float()
        except Exception as error:
            raise SetupError(f"transformers cannot run this model: {first_line(error)}") from error
        self.cache = sequence.cache
        """The kind that the model makes for itself."""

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
        return None if (errors <= tolerance).all() else f"a trial {how} gave other logits"

    def _batched(self, model: PreTrainedModel) -> Tensor:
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

    def _interleaved(self, model: PreTrainedModel) -> Tensor:
        """A model that keeps state in its modules mixes up sequences that take turns."""
        sequence = Plain(model)
        prefill = sequence.feed(self._prompt, all_logits=True)
        Plain(model).feed([self._last] * _SHARED_TOKENS)
        return torch.cat([prefill, sequence.feed([self._last])])


@contextmanager
def _narrow_window(model: PreTrainedModel) -> Iterator[None]:
    """Bring a sliding window within the trial's reach.

    Without `layer_types`, a model may leave the window to its own cache and not to its mask.
    """
    config = model.config.get_text_config()
    window = vars(config).get("sliding_window")
    if not window or getattr(config, "layer_types", None):
        yield
        return
    config.sliding_window = _WINDOW
    try:
        yield
    finally:
        config.sliding_window = window
