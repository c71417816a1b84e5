"""An `EngineRequest`'s prompt, in the form that vLLM takes."""

from typing import Any

from vllm.inputs import tokens_input

from endturn.cache import scoped_salt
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
