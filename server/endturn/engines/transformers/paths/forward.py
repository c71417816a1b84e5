"""What differs from one model's `forward` to the next."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

Media = Mapping[str, Tensor]
"""A prompt's images, as the processor returns them."""

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# These RoPE types do not depend on a sequence's length. "dynamic" rescales only past
# max_position_embeddings, where the served context ends.
_FIXED_ROPE_TYPES = {"default", "dynamic", "linear", "llama3", "proportional", "yarn"}


def takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in _arguments(type(model).forward)


def cache_name(model: PreTrainedModel) -> str:
    """Return the cache's name in `forward` and in its output. Newer releases use `cache`."""
    return next((n for n in ("cache", "cache_params") if takes(model, n)), "past_key_values")


def logits_inputs(model: PreTrainedModel, *, all_logits: bool) -> dict[str, int]:
    """Return the argument that selects the last token's logits or, with 0, those of all tokens."""
    return {"logits_to_keep": 0 if all_logits else 1} if takes(model, "logits_to_keep") else {}


def media_inputs(model: PreTrainedModel, media: Media | None, length: int) -> dict[str, Tensor]:
    """Return the image inputs for `length` tokens, which after a restart include the answer."""
    inputs = {}
    for name, tensor in (media or {}).items():
        if name in TOKEN_TYPES:
            tensor = pad(tensor, (0, length - tensor.shape[1]))
        dtype = model.dtype if tensor.is_floating_point() else tensor.dtype
        inputs[name] = tensor.to(model.device, dtype)
    return inputs


def varying_rope_types(model: PreTrainedModel) -> set[str]:
    """Return the model's RoPE types that depend on a sequence's length, or that are unknown."""
    types = {rope.get("rope_type", "default") for rope in _rope_parameters(model)}
    return types - _FIXED_ROPE_TYPES


def rope_switches(model: PreTrainedModel) -> set[int]:
    """Return the lengths past which all tokens, even early ones, get other RoPE frequencies."""
    longropes = [rope for rope in _rope_parameters(model) if rope.get("rope_type") == "longrope"]
    return {rope["original_max_position_embeddings"] for rope in longropes}


def _rope_parameters(model: PreTrainedModel) -> list[dict[str, Any]]:
    """Return the config's RoPE settings: one set, or one for each type of layer."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


@cache
def _arguments(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
