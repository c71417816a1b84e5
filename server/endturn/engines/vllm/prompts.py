"""Builds vLLM's prompts, and finds the text that marks an image's place in one."""

from typing import Any

from vllm.config import ModelConfig
from vllm.inputs import tokens_input

from endturn.core.cache import scoped_salt
from endturn.core.errors import RequestError, first_line
from endturn.engines.base import EngineRequest


def to_prompt(sequence: EngineRequest) -> dict[str, Any]:
    prompt: dict[str, Any] = dict(sequence.media or tokens_input(sequence.prompt_ids))
    # The ids may extend those that the images were attached to.
    prompt["prompt_token_ids"] = sequence.prompt_ids
    scope = sequence.routing.cache_scope
    if salt := scoped_salt(scope, sequence.params.cache_salt):
        prompt["cache_salt"] = salt
    if scope and sequence.media:
        # vLLM caches an image's encoding under its hash alone, whatever the salt.
        prompt["mm_hashes"] = {
            modality: [scoped_salt(scope, each) for each in hashes]
            for modality, hashes in prompt["mm_hashes"].items()
        }
    return prompt


def image_placeholder(model: ModelConfig, number: int) -> str:
    """Return the model's placeholder, which is empty if its processor inserts images itself."""
    from vllm.model_executor.model_loader import get_model_cls  # This import takes seconds.

    try:
        return get_model_cls(model).get_placeholder_str("image", number) or ""
    except ValueError as error:  # The model takes other media only.
        reason = f"the model cannot take these images: {first_line(error)}"
        raise RequestError("messages", reason, code="invalid_image") from None
