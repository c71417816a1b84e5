"""An `EngineRequest`'s prompt, in the form that vLLM takes."""

from typing import Any

from vllm.config import ModelConfig
from vllm.inputs import tokens_input

from endturn.core.cache import scoped_salt
from endturn.core.errors import RequestError, first_line
from endturn.engines.base import EngineRequest


def to_prompt(sequence: EngineRequest) -> dict[str, Any]:
    prompt: dict[str, Any] = dict(sequence.media or tokens_input(sequence.prompt_ids))
    # They may go on from the ids that the images were attached to.
    prompt["prompt_token_ids"] = sequence.prompt_ids
    scope = sequence.routing.cache_scope
    if salt := scoped_salt(scope, sequence.params.cache_salt):
        prompt["cache_salt"] = salt
    if scope and sequence.media:
        # vLLM keeps the encoder's output for an image under its hash alone, whatever the salt.
        prompt["mm_hashes"] = {
            modality: [scoped_salt(scope, each) for each in hashes]
            for modality, hashes in prompt["mm_hashes"].items()
        }
    return prompt


def image_placeholder(model: ModelConfig, number: int) -> str:
    """Ask the model's class. It has no placeholder if its processor inserts the images itself."""
    from vllm.model_executor.model_loader import get_model_cls  # It takes seconds to import.

    try:
        return get_model_cls(model).get_placeholder_str("image", number) or ""
    except ValueError as error:  # The model takes other media only.
        reason = f"the model cannot take these images: {first_line(error)}"
        raise RequestError("messages", reason, code="invalid_image") from None
