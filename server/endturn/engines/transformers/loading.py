"""Put a checkpoint's weights on the best device, and take them off again."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from endturn.core.errors import SetupError, first_line
from endturn.core.heap import HEAP, trim
from endturn.engines.transformers.default_dtype import DEFAULT_DTYPE
from endturn.model.checkpoint import Checkpoint
from endturn.model.weights import check_weight_files

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}
_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True, slots=True)
class TransformersSettings:
    """How the transformers engine loads and runs a model."""

    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    kv_cache_memory_bytes: int = 2 * 2**30
    gpu: int | None = None


def context_length(checkpoint: Checkpoint, settings: TransformersSettings) -> int:
    wanted = settings.max_model_len or checkpoint.context_length or _UNSTATED_CONTEXT
    return checkpoint.check_context(wanted)


def is_multimodal(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return "vision_config" in config and (
        config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        or "AutoModelForImageTextToText" in config.get("auto_map", ())
    )


def load_model(checkpoint: Checkpoint, settings: TransformersSettings) -> PreTrainedModel:
    """Load the model for the checkpoint's task, or raise a `SetupError` that names the fault."""
    generator = AutoModelForImageTextToText if is_multimodal(checkpoint) else AutoModelForCausalLM
    auto_class, unused = {
        "generate": (generator, ()),
        # We pool the hidden states ourselves, and many checkpoints are saved without a pooler.
        "embed": (AutoModel, ("pooler.",)),
        "score": (AutoModelForSequenceClassification, ()),
        "transcribe": (AutoModelForSpeechSeq2Seq, ()),
    }[checkpoint.task]
    dtype, gpu = settings.dtype, settings.gpu
    if dtype not in ("auto", *_DTYPES):
        raise SetupError(f"dtype '{dtype}' is not auto or one of {', '.join(_DTYPES)}.")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if gpu is not None:
        if gpu >= (count := torch.accelerator.device_count()):
            raise SetupError(f"--devices: there is no GPU {gpu}. This machine has {count}.")
        device = torch.device(device.type, gpu)
    source = checkpoint.source
    # Most CPUs emulate half precision, at a tenth of the speed.
    automatic = torch.float32 if device.type == "cpu" else "auto"
    check_weight_files(checkpoint.folder)
    try:
        with DEFAULT_DTYPE.lent():
            model, report = auto_class.from_pretrained(
                checkpoint.folder if source.is_folder else source.name,
                revision=source.revision,
                cache_dir=source.cache_dir,
                token=source.token,
                trust_remote_code=source.trust_remote_code,
                dtype=_DTYPES.get(dtype, automatic),
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # The report then names the mismatched tensors.
            )
        if not (fault := _fault(report, unused)):
            return model.to(device).eval()
    except Exception as error:  # Each file format and quantizer raises its own exceptions.
        fault = first_line(error)
        if "above report" in fault:  # That report was logged at a level that we hide.
            fault = (
                "tensors that are merged at loading, such as a layer's experts, are missing or "
                "differ in shape. TRANSFORMERS_VERBOSITY=warning lists them."
            )
    raise SetupError(f"The weights of '{source.name}' did not load: {fault}")


def free_weights(modules: "weakref.WeakSet[torch.nn.Module]", born_at: float) -> None:
    """Give back the memory of a model's `modules`, which its engine no longer refers to."""
    if modules:  # They are in a reference cycle.
        HEAP.collect(born_at)
    empty_device_cache()
    trim()


def empty_device_cache() -> None:
    """Return the memory that torch keeps for reuse, so that another process can have it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.xpu.is_initialized():
        torch.xpu.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def _fault(report: dict[str, Any], unused: tuple[str, ...]) -> str | None:
    """Describe missing or misshapen tensors, which transformers would fill with random numbers."""
    faults = [f"{name} is missing" for name in sorted(report["missing_keys"])] + [
        f"{name} has shape {list(found)} where the config needs {list(needed)}"
        for name, found, needed in sorted(report["mismatched_keys"])
    ]
    if not (faults := [fault for fault in faults if not fault.startswith(unused)]):
        return None
    others = f", and {len(faults) - 1} more are missing or misshapen" if faults[1:] else ""
    return f"{faults[0]}{others}. Copy or download the checkpoint again."
