"""Run the model: one sequence alone, or many side by side over one left-padded KV cache."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicLayer, PreTrainedModel

KeyValues = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, shaped [rows, heads, tokens, size]."""

_SPARE_COLUMNS = 128


def can_batch(model: PreTrainedModel) -> bool:
    """Whether a sequence gives the same result when padded and placed beside others."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    rope = str(getattr(config, "rope_parameters", None))
    return (
        not getattr(model, "_is_stateful", False)  # Newer releases say so in layer_types.
        and layers <= {"full_attention", "sliding_attention"}
        and "position_ids" in inspect.signature(model.forward).parameters
        and _cache_name(model) in ("cache", "past_key_values")
        # These scale by the batch's largest position, so a long neighbour would change a row.
        and "'dynamic'" not in rope
        and "'longrope'" not in rope
    )


def _cache_name(model: PreTrainedModel) -> str:
    """The argument, and the field of the output. Newer releases call it `cache` in every model."""
    arguments = inspect.signature(model.forward).parameters
    return next((n for n in ("cache", "cache_params") if n in arguments), "past_key_values")


class _Layer(DynamicLayer):  # type: ignore[misc]
    """Appends into spare columns, where `DynamicLayer` copies itself whole at every step.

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


class Solo:
    """One sequence. With no `prefix`, not even an empty one, the model picks its own cache."""

    def __init__(self, model: PreTrainedModel, prefix: KeyValues | None) -> None:
        self._model = model
        self._cache = None if prefix is None else _cache_of(prefix)
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = _cache_name(model)
        self.length = prefix[0][0].shape[2] if prefix else 0

    def feed(
        self, ids: list[int], *, all_logits: bool = False, media: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """The logits after the last token, or after each, shaped [tokens, vocabulary]."""
        options: dict[str, Any] = {self._cache_name: self._cache, "use_cache": True}
        for name, tensor in (media or {}).items():
            dtype = self._model.dtype if tensor.is_floating_point() else tensor.dtype
            options[name] = tensor.to(self._model.device, dtype)
        if "logits_to_keep" in self._arguments and not all_logits:
            options["logits_to_keep"] = 1
        output = self._model(input_ids=torch.tensor([ids], device=self._model.device), **options)
        self._cache = output[self._cache_name]
        self.length += len(ids)
        logits: Tensor = output.logits[0]
        return logits

    def key_values(self) -> KeyValues:
        return _contents(self._cache)


class Batch:
    """Sequences that each take one token a step."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._cache_name = _cache_name(model)
        self._cache = _cache_of([])
        self._lengths: list[int] = []

    def extend(self, newcomers: list[KeyValues]) -> None:
        parts = [_contents(self._cache), *newcomers] if self._lengths else newcomers
        self._lengths += [part[0][0].shape[2] for part in newcomers]
        width = max(self._lengths)

        def stack(tensors: list[Tensor]) -> Tensor:
            return torch.cat([pad(t, (0, 0, width - t.shape[2], 0)) for t in tensors])

        layers = zip(*parts, strict=True)
        self._cache = _cache_of(
            [(stack([k for k, _ in layer]), stack([v for _, v in layer])) for layer in layers]
        )

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the columns that are now all padding."""
        self._lengths = [self._lengths[row] for row in rows]
        width = max(self._lengths, default=0)
        kept = _contents(self._cache) if rows else []
        self._cache = _cache_of([(k[rows, :, -width:], v[rows, :, -width:]) for k, v in kept])

    def step(self, tokens: list[int]) -> Tensor:
        device = self._model.device
        positions = torch.tensor(self._lengths, device=device)[:, None]
        width = max(self._lengths)
        output = self._model(
            input_ids=torch.tensor(tokens, device=device)[:, None],
            position_ids=positions,
            attention_mask=torch.arange(width + 1, device=device) >= width - positions,
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        self._lengths = [length + 1 for length in self._lengths]
        logits: Tensor = output.logits[:, -1]
        return logits
