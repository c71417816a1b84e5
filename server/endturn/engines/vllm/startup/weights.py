"""vLLM starts without a linear layer's weight, and serves whatever that memory held."""

import copy
from collections.abc import Set

import torch
import transformers
from vllm.config import ModelConfig

from endturn.errors import SetupError


def refuse_missing_tensors(config: ModelConfig, stored: Set[str]) -> None:
    """Only where transformers has the same text model, and knows every stored name."""
    if not stored or config.quantization or config.is_multimodal_model:
        return
    kind = getattr(transformers, config.architecture, None)
    if config.runner_type != "generate" or kind is None or kind._keys_to_ignore_on_load_missing:
        return
    if type(config.hf_config) is not kind.config_class:
        return
    try:
        with torch.device("meta"):
            model = kind(copy.deepcopy(config.hf_config))
    except Exception:  # vLLM has its own model code, which may still run this config.
        return
    missing = sorted(dict(model.named_parameters()).keys() - stored)
    if missing and stored <= model.state_dict().keys():
        others = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise SetupError(
            f"The weights of '{config.model}' lack {missing[0]}{others}. "
            "Copy or download the checkpoint again."
        )
