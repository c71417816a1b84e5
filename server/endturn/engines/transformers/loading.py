"""Put a checkpoint's weights on the best device."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from endturn.errors import SetupError, first_line
from endturn.model.checkpoint import Checkpoint

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}
_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True, slots=True)
class Settings:
    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    kv_cache_memory_bytes: int = 2 * 2**30


def context_length(checkpoint: Checkpoint, settings: Settings) -> int:
    wanted = settings.max_model_len or checkpoint.context_length or _UNSTATED_CONTEXT
    return checkpoint.check_context(wanted)


def is_multimodal(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return "vision_config" in config and (
        config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        or "AutoModelForImageTextToText" in config.get("auto_map", ())
    )


def load_generator(checkpoint: Checkpoint, dtype: str) -> PreTrainedModel:
    auto_class = AutoModelForImageTextToText if is_multimodal(checkpoint) else AutoModelForCausalLM
    return load_model(auto_class, checkpoint, dtype)


def load_model(auto_class: Any, checkpoint: Checkpoint, dtype: str) -> PreTrainedModel:
    if dtype not in ("auto", *_DTYPES):
        raise SetupError(f"dtype '{dtype}' is not auto or one of {', '.join(_DTYPES)}.")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    source = checkpoint.source
    # Most CPUs emulate half precision, at a tenth of the speed.
    automatic = torch.float32 if device.type == "cpu" else "auto"
    try:
        model = auto_class.from_pretrained(
            checkpoint.folder if source.is_folder else source.name,
            revision=source.revision,
            cache_dir=source.cache_dir,
            token=source.token,
            trust_remote_code=source.trust_remote_code,
            dtype=_DTYPES.get(dtype, automatic),
        )
        return model.to(device).eval()
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise SetupError(
            f"The weights of '{source.name}' did not load: {first_line(error)}"
        ) from None
