"""What differs from one model's `forward` to the next."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

Media = Mapping[str, Tensor]
"""A prompt's images, as the processor gives them."""

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# "dynamic" rescales only past max_position_embeddings, where the served context ends.
_FIXED_ROPE_TYPES = {"default", "dynamic", "linear", "llama3", "proportional", "yarn"}


def takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in _arguments(type(model).forward)


def cache_name(model: PreTrainedModel) -> str:
    """The argument, and the field of the output. Newer releases call it `cache` in every model."""
    return next((n for n in ("cache", "cache_params") if takes(model, n)), "past_key_values")


def logits_inputs(model: PreTrainedModel, *, all_logits: bool) -> dict[str, int]:
    """Keeping 0 means keeping all."""
    return {"logits_to_keep": 0 if all_logits else 1} if takes(model, "logits_to_keep") else {}


def media_inputs(model: PreTrainedModel, media: Media | None, length: int) -> dict[str, Tensor]:
    """For `length` tokens, which include the answer so far when a sequence is read in again."""
    inputs = {}
    for name, tensor in (media or {}).items():
        if name in TOKEN_TYPES:
            tensor = pad(tensor, (0, length - tensor.shape[1]))
        dtype = model.dtype if tensor.is_floating_point() else tensor.dtype
        inputs[name] = tensor.to(model.device, dtype)
    return inputs


def varying_rope_types(model: PreTrainedModel) -> set[str]:
    """Those that depend on it, and those that are unknown here."""
    return {
        rope.get("rope_type", "default") for rope in _rope_parameters(model)
    } - _FIXED_ROPE_TYPES


def rope_switches(model: PreTrainedModel) -> set[int]:
    """The lengths past which every token, however early, is rotated by other frequencies."""
    longropes = [rope for rope in _rope_parameters(model) if rope.get("rope_type") == "longrope"]
    return {rope["original_max_position_embeddings"] for rope in longropes}


def _rope_parameters(model: PreTrainedModel) -> list[dict[str, Any]]:
    """A config has one set, or one for each type of layer."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


@cache
def _arguments(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
