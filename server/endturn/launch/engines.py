"""Choose and start an engine. Each is imported only once chosen, since imports take seconds."""

import logging
from dataclasses import fields
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from endturn.core.errors import SetupError
from endturn.core.options import TORCH_ENGINES
from endturn.engines.base import Engine, Supervised
from endturn.engines.lifetime import start_step
from endturn.engines.llamacpp.command import LlamaCppSettings, checked_flags, find_program
from endturn.launch.gpu import has_gpu
from endturn.launch.options import ModelOptions
from endturn.launch.vllm import start_vllm
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import Source

if TYPE_CHECKING:
    from endturn.engines.transformers.encoders import TransformersPooling, TransformersSpeech
    from endturn.engines.transformers.engine import TransformersEngine
    from endturn.engines.transformers.loading import TransformersSettings
    from endturn.engines.vllm.startup.group import Member

log = logging.getLogger(__name__)

_INSTALL_VLLM = "Install it with: pip install 'vllm>=0.32,<0.37'"
# These defaults are small because llama.cpp allocates every slot's whole context at once, and often
# runs on a laptop.
_LLAMACPP_SLOTS = 4
_LLAMACPP_CONTEXT = 8192


def engine_without_probing(options: ModelOptions) -> str:
    """Return the engine that the options ask for, or "auto" if that depends on a GPU."""
    is_gguf = Source(options.model).is_gguf
    if options.engine == "llamacpp" and not is_gguf:
        raise SetupError(
            f"--engine llamacpp needs a .gguf file or repo:quant, and '{options.model}' is neither."
        )
    if is_gguf and options.engine in TORCH_ENGINES:
        raise SetupError(f"A GGUF model needs --engine llamacpp, not {options.engine}.")
    return "llamacpp" if is_gguf and options.engine == "auto" else options.engine


def choose_engine(options: ModelOptions) -> str:
    """Return the engine that will run the model here, and refuse one that is not installed."""
    name = engine_without_probing(options)
    if name == "llamacpp":
        find_program(options.llama_server)  # This fails before gigabytes are downloaded.
    has_vllm = find_spec("vllm") is not None
    if name == "vllm" and not has_vllm:
        raise SetupError(f"--engine vllm needs the vllm extra. {_INSTALL_VLLM}")
    if name not in ("auto", *TORCH_ENGINES):
        return name
    is_on_gpu = has_gpu(for_vllm=has_vllm and name != "transformers")
    if name != "auto":
        return name
    if not is_on_gpu:
        return "transformers"
    if not has_vllm:
        log.warning("vLLM would be faster on this GPU than transformers. %s", _INSTALL_VLLM)
    return "vllm" if has_vllm else "transformers"


async def start_engine(
    name: str, checkpoint: Checkpoint, options: ModelOptions, member: "Member | None"
) -> Supervised:
    """Start an engine that has the protocol of the checkpoint's task, or of those it lists."""
    if name == "llamacpp":
        return await _start_llamacpp(checkpoint, options)
    if name == "vllm":
        return await start_vllm(checkpoint, options, member)
    return await start_step(lambda: _load_transformers(checkpoint, options), lambda it: it.close())


def _load_transformers(
    checkpoint: Checkpoint, options: ModelOptions
) -> "TransformersEngine | TransformersPooling | TransformersSpeech":
    if checkpoint.head:
        from endturn.engines.transformers.encoders import TransformersPooling, TransformersSpeech

        kind = TransformersSpeech if checkpoint.task == "transcribe" else TransformersPooling
        return kind(checkpoint, transformers_settings(options))
    from endturn.engines.transformers.engine import TransformersEngine

    return TransformersEngine(checkpoint, transformers_settings(options))


def transformers_settings(options: ModelOptions) -> "TransformersSettings":
    from endturn.engines.transformers.loading import TransformersSettings

    # An option that is unset or -1 leaves the engine's own default.
    given = {f.name: getattr(options, f.name, None) for f in fields(TransformersSettings)}
    sizes = {name: size for name, size in given.items() if isinstance(size, int) and size > 0}
    return TransformersSettings(options.dtype, gpu=next(iter(options.devices), None), **sizes)


async def _start_llamacpp(checkpoint: Checkpoint, options: ModelOptions) -> Engine:
    await start_step(lambda: import_module("endturn.engines.llamacpp.engine"))
    from endturn.engines.llamacpp.engine import LlamaCppEngine
    from endturn.engines.llamacpp.splitting import settle_splitting

    assert checkpoint.gguf is not None
    settings = LlamaCppSettings(
        program=find_program(options.llama_server),
        context_length=llamacpp_context(checkpoint, options),
        slots=options.max_num_seqs or _LLAMACPP_SLOTS,
        flags=checked_flags(options.engine_flags),
        separates_caches=options.separates_caches,
    )
    if options.separates_caches and {"--cache-ram", "-cram"}.intersection(settings.flags):
        log.warning("--cache-ram is unused, since all keys would share it. See --share-caches.")
    if not (options.tokenizer or options.tokenizer_revision):
        await settle_splitting(checkpoint, settings.program)
    return await LlamaCppEngine.launch(checkpoint, checkpoint.gguf, settings)


def llamacpp_context(checkpoint: Checkpoint, options: ModelOptions) -> int:
    if options.max_model_len is None or options.max_model_len < 0:
        return min(checkpoint.context_length or _LLAMACPP_CONTEXT, _LLAMACPP_CONTEXT)
    return checkpoint.check_context(options.max_model_len)
