"""Put a checkpoint's weights on the best device."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from endturn.errors import SetupError, first_line
from endturn.model.checkpoint import Checkpoint

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}


def load_model(checkpoint: Checkpoint, dtype: str) -> PreTrainedModel:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    source = checkpoint.source
    # Most CPUs emulate half precision, at a tenth of the speed.
    automatic = torch.float32 if device.type == "cpu" else "auto"
    try:
        model = AutoModelForCausalLM.from_pretrained(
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
