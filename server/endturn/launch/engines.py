"""Choose and start an engine. Each is imported only once chosen, since imports take seconds."""

import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from endturn.engines.base import EmbeddingEngine, Engine
from endturn.engines.llamacpp.command import Settings as LlamaSettings
from endturn.engines.llamacpp.command import checked_flags, find_program
from endturn.errors import SetupError, did_you_mean
from endturn.launch.checkpoint import adapter_folders
from endturn.launch.options import ModelOptions
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import Source
from endturn.model.pooling import Pooling

if TYPE_CHECKING:
    from endturn.engines.transformers.loading import Settings
    from endturn.engines.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

_INSTALL_VLLM = "Install it with: pip install '.[vllm]' in endturn's checkout, or pip install vllm"
# Ours that vLLM must see as well.
_FORWARDED = (
    *("revision", "tokenizer", "tokenizer_revision", "download_dir", "hf_token"),
    *("dtype", "max_model_len", "max_num_seqs", "kv_cache_memory_bytes"),
)
_NOT_FOR_LLAMACPP = {
    "dtype": "a GGUF file's precision is fixed",
    "kv_cache_memory_bytes": "its cache holds --max-num-seqs times --max-model-len tokens",
    "lora_modules": "adapters need --engine vllm",
    **dict.fromkeys(
        ("base_url", "upstream", "upstream_timeout", "upstream_retries"), "it has no upstream"
    ),
}
# llama.cpp allocates every slot's whole context at once, and often runs on a laptop.
_LLAMACPP_SLOTS = 4
_LLAMACPP_CONTEXT = 8192


def choose_engine(options: ModelOptions) -> str:
    is_gguf = Source(options.model).is_gguf
    if options.engine == "llamacpp" or (options.engine == "auto" and is_gguf):
        _check_llamacpp_options(options, is_gguf)
        return "llamacpp"
    if is_gguf and options.engine in ("vllm", "transformers"):
        raise SetupError(f"A GGUF model needs --engine llamacpp, not {options.engine}.")
    if options.llama_server:
        raise SetupError("--llama-server applies to the llamacpp engine, which runs GGUF models.")
    has_vllm = find_spec("vllm") is not None
    if options.engine == "vllm" and not has_vllm:
        raise SetupError(f"--engine vllm needs the vllm extra. {_INSTALL_VLLM}")
    if options.engine != "auto":
        return options.engine
    import torch

    if not torch.cuda.is_available():
        return "transformers"
    if not has_vllm:
        log.warning("vLLM would be faster on this GPU than transformers. %s", _INSTALL_VLLM)
    return "vllm" if has_vllm else "transformers"


async def start_engine(
    name: str, checkpoint: Checkpoint, options: ModelOptions, known_flags: Sequence[str]
) -> Engine:
    """`known_flags` are the caller's own, to suggest for one that is misspelt."""
    if name == "llamacpp":
        return await _start_llamacpp(checkpoint, options, known_flags)
    if name == "vllm":
        return await _start_vllm(checkpoint, options, known_flags)
    refuse_vllm_options(name, options, known_flags)
    from endturn.engines.transformers.engine import TransformersEngine

    return TransformersEngine(checkpoint, _transformers_settings(options))


async def start_embedding_engine(
    name: str,
    checkpoint: Checkpoint,
    pooling: Pooling,
    options: ModelOptions,
    known_flags: Sequence[str],
) -> EmbeddingEngine:
    if options.lora_modules:
        raise SetupError("--lora-modules: adapters apply to models that generate text.")
    if name == "vllm":
        return await _start_vllm(checkpoint, options, known_flags)
    refuse_vllm_options(name, options, known_flags)
    from endturn.engines.transformers.embedding import TransformersEmbeddings

    return TransformersEmbeddings(checkpoint, pooling, _transformers_settings(options))


def refuse_vllm_options(name: str, options: ModelOptions, known_flags: Sequence[str]) -> None:
    if options.lora_modules:
        raise SetupError(f"--lora-modules needs --engine vllm, and this is the {name} engine.")
    if options.engine_flags:
        flag = options.engine_flags[0].partition("=")[0]
        hint = did_you_mean(flag, known_flags, cutoff=0.8)
        raise SetupError(
            f"{flag} is not a flag of endturn or of the {name} engine."
            + (hint or " vLLM's own flags need --engine vllm.")
        )


async def _start_vllm(
    checkpoint: Checkpoint, options: ModelOptions, known_flags: Sequence[str]
) -> "VllmEngine":
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A fork would inherit our listening socket, our threads and any CUDA state.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    from endturn.engines.vllm.config import parse_flags
    from endturn.engines.vllm.engine import VllmEngine

    args = parse_flags(options.engine_flags, known_flags)
    args.model = str(checkpoint.folder) if checkpoint.source.is_folder else options.model
    args.trust_remote_code = options.trust_remote_code
    if checkpoint.pooling:
        args.runner = "pooling"
    for name in _FORWARDED:
        if (value := getattr(options, name)) is not None:
            setattr(args, name, value)
    return await VllmEngine.launch(args, adapter_folders(options))


def _check_llamacpp_options(options: ModelOptions, is_gguf: bool) -> None:
    """Before gigabytes are downloaded."""
    if not is_gguf:
        raise SetupError(
            f"--engine llamacpp needs a .gguf file or repo:quant, and '{options.model}' is neither."
        )
    for name, reason in _NOT_FOR_LLAMACPP.items():
        if getattr(options, name) not in (getattr(ModelOptions(), name), []):
            flag = "--" + name.replace("_", "-")
            raise SetupError(f"{flag} does not apply to the llamacpp engine: {reason}.")
    find_program(options.llama_server)


async def _start_llamacpp(
    checkpoint: Checkpoint, options: ModelOptions, known_flags: Sequence[str]
) -> Engine:
    from endturn.engines.llamacpp.engine import LlamaCppEngine

    assert checkpoint.gguf is not None
    settings = LlamaSettings(
        program=find_program(options.llama_server),
        context_length=_llamacpp_context(options.max_model_len, checkpoint.context_length),
        slots=options.max_num_seqs or _LLAMACPP_SLOTS,
        flags=checked_flags(options.engine_flags, known_flags),
    )
    return await LlamaCppEngine.launch(checkpoint, checkpoint.gguf, settings)


def _llamacpp_context(wanted: int | None, trained: int | None) -> int:
    if wanted is None or wanted < 0:
        return min(trained or _LLAMACPP_CONTEXT, _LLAMACPP_CONTEXT)
    if trained and wanted > trained:
        raise SetupError(f"--max-model-len {wanted} is above this model's context of {trained}.")
    return wanted


def _transformers_settings(options: ModelOptions) -> "Settings":
    from endturn.engines.transformers.loading import Settings

    sizes = ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes")
    given = {name: size for name in sizes if (size := getattr(options, name) or 0) > 0}
    return Settings(options.dtype, **given)
