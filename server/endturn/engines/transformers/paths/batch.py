"""The fast path: a prompt is prefilled alone, then decodes with others in a left-padded cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicLayer, PreTrainedModel

from endturn.engines.transformers.paths.forward import (
    Media,
    cache_name,
    logits_inputs,
    media_inputs,
)

KeyValues = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, shaped [rows, heads, tokens, size]."""

_SPARE_COLUMNS = 128


class _Layer(DynamicLayer):  # type: ignore[misc]
    """A layer's KV cache that appends into spare columns. `DynamicLayer` copies at every step.

    It keeps every token even under a sliding window, which the attention mask enforces.
    """

    keys: Tensor
    values: Tensor
    is_initialized: bool
    _room: tuple[Tensor, Tensor] | None = None

    def load(self, keys: Tensor, values: Tensor) -> "_Layer":
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values
        return self

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.load(keys[:, :, :0], values[:, :, :0])
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        if self._room is None or end > self._room[0].shape[2]:
            spare = (0, 0, 0, end - start + _SPARE_COLUMNS)
            self._room = pad(self.keys, spare), pad(self.values, spare)
        self._room[0][:, :, start:end] = keys
        self._room[1][:, :, start:end] = values
        self.keys, self.values = self._room[0][:, :, :end], self._room[1][:, :, :end]
        return self.keys, self.values


def _cache_of(key_values: KeyValues) -> Cache:
    if not key_values:
        return Cache(layer_class_to_replicate=_Layer)
    return Cache(layers=[_Layer().load(keys, values) for keys, values in key_values])


def _contents(cache: Cache) -> KeyValues:
    return [(layer.keys, layer.values) for layer in cache.layers]


class SoloSequence:
    """Prefills one sequence in its own cache, before it joins a batch."""

    def __init__(self, model: PreTrainedModel, prefix: KeyValues) -> None:
        self._model = model
        self._cache = _cache_of(prefix)
        self.length = prefix[0][0].shape[2] if prefix else 0

    def feed(
        self, ids: list[int], *, all_logits: bool = False, media: Media | None = None
    ) -> Tensor:
        """Return the logits after the last token, or after each, as [tokens, vocabulary]."""
        model = self._model
        output = model(
            input_ids=torch.tensor([ids], device=model.device),
            use_cache=True,
            **{cache_name(model): self._cache},
            **logits_inputs(model, all_logits=all_logits),
            **media_inputs(model, media, len(ids)),
        )
        self.length += len(ids)
        logits: Tensor = output.logits[0]
        return logits

    def key_values(self) -> KeyValues:
        return _contents(self._cache)


class DecodeBatch:
    """Sequences that each decode one token per step. A method that fails leaves them unchanged."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._cache_name = cache_name(model)
        self._cache = _cache_of([])
        self._lengths: list[int] = []

    def extend(self, newcomers: list[KeyValues]) -> None:
        parts = [_contents(self._cache), *newcomers] if self._lengths else newcomers
        lengths = self._lengths + [part[0][0].shape[2] for part in newcomers]
        width = max(lengths)

        def stack(tensors: list[Tensor]) -> Tensor:
            return torch.cat([pad(t, (0, 0, width - t.shape[2], 0)) for t in tensors])

        layers = zip(*parts, strict=True)
        self._cache = _cache_of(
            [(stack([k for k, _ in layer]), stack([v for _, v in layer])) for layer in layers]
        )
        self._lengths = lengths

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the columns that are then all padding."""
        lengths = [self._lengths[row] for row in rows]
        width = max(lengths, default=0)
        kept = _contents(self._cache) if rows else []
        self._cache = _cache_of([(k[rows, :, -width:], v[rows, :, -width:]) for k, v in kept])
        self._lengths = lengths

    def step(self, tokens: list[int]) -> Tensor:
        device = self._model.device
        positions = torch.tensor(self._lengths, device=device)[:, None]
        width = max(self._lengths)
        try:
            output = self._model(
                input_ids=torch.tensor(tokens, device=device)[:, None],
                position_ids=positions,
                attention_mask=torch.arange(width + 1, device=device) >= width - positions,
                use_cache=True,
                **{self._cache_name: self._cache},
            )
        except Exception:
            # The layers before the failure have a column more than the rest.
            uneven = _contents(self._cache)
            self._cache = _cache_of([(k[:, :, :width], v[:, :, :width]) for k, v in uneven])
            raise
        self._lengths = [length + 1 for length in self._lengths]
        logits: Tensor = output.logits[:, -1]
        return logits
