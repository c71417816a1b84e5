"""Images as a multimodal model's extra inputs."""

import itertools
from typing import Any

import torch
from PIL.Image import Image
from transformers import AutoProcessor

from endturn.errors import RequestError, SetupError, first_line
from endturn.model.checkpoint import Checkpoint

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def sees_images(checkpoint: Checkpoint) -> bool:
    # Models with multi-axis positions keep per-request state, which a shared batch would mix up.
    return "vision_config" in checkpoint.config and "mrope" not in str(checkpoint.config)


class Vision:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            self._processor = AutoProcessor.from_pretrained(
                checkpoint.folder, trust_remote_code=checkpoint.source.trust_remote_code
            )
        except (OSError, ValueError, ImportError) as error:
            raise SetupError(f"The image processor did not load: {first_line(error)}") from None

    def attach(self, ids: list[int], images: list[Image]) -> tuple[list[int], dict[str, Any]]:
        """The processor only takes text, which would turn a caller's words into control tokens.

        So it is given the placeholders alone, and what it makes of each goes into our ids.
        """
        processor, tokenizer = self._processor, self._processor.tokenizer
        placeholder = tokenizer.convert_tokens_to_ids(processor.image_token)
        if ids.count(placeholder) != len(images):
            raise RequestError("messages", "the chat template did not place every image.")
        text = tokenizer.eos_token.join([processor.image_token] * len(images))
        try:
            inputs = dict(
                processor(
                    text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
                )
            )
        except ValueError as error:
            reason = f"the model cannot take these images: {first_line(error)}"
            raise RequestError("messages", reason, code="invalid_image") from None
        groups = itertools.groupby(
            inputs.pop("input_ids")[0].tolist(), tokenizer.eos_token_id.__eq__
        )
        expansions = iter([list(group) for is_separator, group in groups if not is_separator])
        expanded = [
            new for old in ids for new in (next(expansions) if old == placeholder else [old])
        ]
        inputs.pop("attention_mask", None)
        for name in inputs.keys() & _TOKEN_TYPES:
            inputs[name] = (torch.tensor([expanded]) == processor.image_token_id).long()
        return expanded, inputs
