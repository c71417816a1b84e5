"""Refuses a checkpoint that lacks tensors. vLLM would start, and use uninitialized memory."""

import copy
import re
from collections.abc import Set
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from vllm.config import ModelConfig

from endturn.core.errors import SetupError
from endturn.model.weights import find_gaps


def refuse_missing_tensors(config: ModelConfig, stored: Set[str]) -> None:
    if not stored:
        return
    if missing := sorted(
        _absent_parameters(config, stored) or find_gaps(Path(config.model), stored)
    ):
        others = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise SetupError(
            f"The weights of '{config.model}' lack {missing[0]}{others}. "
            "Copy or download the checkpoint again."
        )


def _absent_parameters(config: ModelConfig, stored: Set[str]) -> set[str]:
    """Return the tensors that transformers' text model lacks, if it knows every stored name."""
    if config.quantization or config.is_multimodal_model:
        return set()
    kind = getattr(transformers, config.architecture, None)
    if config.runner_type != "generate" or kind is None or kind._keys_to_ignore_on_load_missing:
        return set()
    if type(config.hf_config) is not kind.config_class:
        return set()
    try:
        with torch.device("meta"):
            model = kind(copy.deepcopy(config.hf_config))
        in_memory = dict(model.named_parameters()), model.state_dict()
        # A checkpoint usually has a tensor for each expert, where the model has one for them all.
        on_disk = [revert_weight_conversion(model, tensors) for tensors in in_memory]
    except Exception:  # vLLM has its own model code, which may still run this config.
        return set()
    spare = model._keys_to_ignore_on_load_unexpected or ()
    for needed, known in (in_memory, on_disk):
        if all(any(re.search(each, name) for each in spare) for name in stored - known.keys()):
            return set(needed.keys() - stored)
    return set()
