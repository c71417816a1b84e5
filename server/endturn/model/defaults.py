"""The sampling defaults that a checkpoint's generation_config.json asks for."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from endturn.core.params import GenerationParams

log = logging.getLogger(__name__)

_KEYS = (
    "max_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
)


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    wanted = {key: generation_config[key] for key in _KEYS if key in generation_config}
    if generation_config.get("do_sample") is False:
        wanted["temperature"] = 0
    defaults: dict[str, Any] = {}
    for key, value in wanted.items():
        try:
            defaults |= GenerationParams.model_validate({key: value}).model_dump(exclude_unset=True)
        except ValidationError:
            log.warning("generation_config.json: ignoring %s=%r, which is invalid.", key, value)
    return defaults
