"""Turns images into a multimodal model's extra inputs."""

import itertools
import logging
import re
import sys
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoProcessor, PreTrainedModel

from endturn.core.errors import RequestError, first_line
from endturn.engines.media import Decoded, MediaSupport, unusable_media
from endturn.engines.transformers.loading import is_multimodal
from endturn.engines.transformers.paths.forward import TOKEN_TYPES
from endturn.model.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Vision:
    """Wraps a model's image processor. If that does not load, the model still serves text."""

    def __init__(self, checkpoint: Checkpoint, model: PreTrainedModel) -> None:
        self._processor: Any = None
        self.problem: str | None = None
        """Why this multimodal model cannot take images, worded for a caller."""
        if not is_multimodal(checkpoint):
            return
        # Such models store a prompt's position offsets in the model, where rows would mix them up.
        if "mrope" in str(checkpoint.config) or hasattr(model.base_model, "get_rope_index"):
            self.problem = "this model's images have multi-axis positions, and need --engine vllm."
            return
        try:
            processor = AutoProcessor.from_pretrained(
                checkpoint.folder, trust_remote_code=checkpoint.source.trust_remote_code
            )
        except Exception as error:  # Each processor fails in its own way.
            self.problem = _explain(error)
            log.warning("Serving text only: %s (%s)", self.problem, first_line(error))
            return
        # If the checkpoint has no processor files, AutoProcessor returns the tokenizer.
        if hasattr(processor, "image_processor") and hasattr(processor, "image_token"):
            self._processor = processor

    @property
    def support(self) -> MediaSupport:
        if self._processor is None:
            return MediaSupport(why_not={"image": self.problem} if self.problem else {})
        token = str(self._processor.image_token)
        return MediaSupport({"image": sys.maxsize}, placeholder=lambda modality, number: token)

    def attach(self, ids: list[int], images: list[Decoded]) -> tuple[list[int], dict[str, Any]]:
        """Expand each image placeholder in `ids`, and return the new ids and the image inputs.

        The processor takes only text, and would turn a caller's words into control tokens. So it
        gets the placeholders alone, and its expansion of each is spliced into our ids.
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
            raise unusable_media(error, "image") from None
        groups = itertools.groupby(
            inputs.pop("input_ids")[0].tolist(), tokenizer.eos_token_id.__eq__
        )
        expansions = iter([list(group) for is_separator, group in groups if not is_separator])
        expanded = [
            new for old in ids for new in (next(expansions) if old == placeholder else [old])
        ]
        inputs.pop("attention_mask", None)
        for name in inputs.keys() & TOKEN_TYPES:
            inputs[name] = (torch.tensor([expanded]) == processor.image_token_id).long()
        return expanded, inputs


def _explain(error: Exception) -> str:
    """Explain a processor's failure without the error's text, which may hold the server's paths."""
    if found := re.search(r"requires the (\w+) library|(torchvision)", str(error), re.IGNORECASE):
        package = (found[1] or found[2]).lower()
        if find_spec(package) is None:
            return f"this model's images need {package}. On the server, `pip install {package}`."
    return "this model's image processor did not load. The server's log says why."
