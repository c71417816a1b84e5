"""Our options as vLLM's."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from endturn.launch.checkpoint import adapter_folders
from endturn.launch.options import ModelOptions
from endturn.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from endturn.engines.vllm.engine import VllmEngine

# Ours that vLLM must see as well.
_FORWARDED = (
    *("revision", "tokenizer", "tokenizer_revision", "tokenizer_mode", "download_dir", "hf_token"),
    *("dtype", "max_model_len", "max_num_seqs", "kv_cache_memory_bytes", "trust_remote_code"),
)


def vllm_arguments(
    checkpoint: Checkpoint, options: ModelOptions, known_flags: Sequence[str]
) -> Any:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A fork would inherit our listening socket, our threads and any CUDA state.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    from endturn.engines.vllm.flags import parse_flags

    settings = {name: getattr(options, name) for name in _FORWARDED}
    settings |= {
        "model": str(checkpoint.folder) if checkpoint.source.is_folder else options.model,
        "enable_lora": True if options.lora_modules else None,
        "runner": "pooling" if checkpoint.pooling else None,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    return parse_flags(options.engine_flags, given, known_flags)


async def start_vllm(
    checkpoint: Checkpoint, options: ModelOptions, known_flags: Sequence[str]
) -> "VllmEngine":
    args = vllm_arguments(checkpoint, options, known_flags)
    from endturn.engines.vllm.engine import VllmEngine

    return await VllmEngine.launch(args, adapter_folders(options), options.group_member)
