"""What differs from one model's `forward` to the next."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache

from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

Media = Mapping[str, Tensor]
"""A prompt's images, as the processor gives them."""

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@cache
def _arguments(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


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
