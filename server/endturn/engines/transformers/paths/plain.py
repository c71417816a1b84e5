"""The plain path: one sequence with the model's own cache, fed as `generate` feeds it."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from endturn.engines.transformers.paths.forward import (
    Media,
    cache_name,
    logits_inputs,
    media_inputs,
    rope_switches,
    takes,
)


class PlainSequence:
    def __init__(self, model: PreTrainedModel) -> None:
        self.cache: Any = None
        """Stays None if the model returns no cache. Every step then reads the whole sequence."""
        self._model = model
        self._switches = rope_switches(model)
        self._ids: list[int] = []
        self._media: Media | None = None

    @property
    def length(self) -> int:
        return len(self._ids)

    def feed(
        self, ids: list[int], *, all_logits: bool = False, media: Media | None = None
    ) -> Tensor:
        """Return the logits after the last token, or after each, as [tokens, vocabulary]."""
        model, name = self._model, cache_name(self._model)
        if any(self.length <= switch < self.length + len(ids) for switch in self._switches):
            self.cache = None
        self._ids += ids
        self._media = media or self._media

        whole = torch.tensor([self._ids], device=model.device)
        options: dict[str, Any] = {"use_cache": True, "attention_mask": torch.ones_like(whole)}
        if takes(model, "position_ids"):
            options["position_ids"] = torch.arange(self.length, device=model.device)[None]
        if self.cache is None:
            options |= media_inputs(model, self._media, self.length)
        else:
            options |= {name: self.cache, "next_sequence_length": len(ids)}
        inputs = model.prepare_inputs_for_generation(
            whole, is_first_iteration=self.cache is None, **options
        )
        output = model(**inputs | logits_inputs(model, all_logits=all_logits), return_dict=True)
        self.cache = output.get(name)
        logits: Tensor = output.logits[0, -len(ids) :]
        return logits
