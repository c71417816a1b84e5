"""Choose and start an engine. Each is imported only once chosen, since imports take seconds."""

import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING

from endturn.core.errors import SetupError, UnknownFlagError
from endturn.engines.base import Engine
from endturn.engines.llamacpp.command import find_program
from endturn.launch.gpu import has_gpu
from endturn.launch.llamacpp import check_llamacpp_options, start_llamacpp
from endturn.launch.options import LORA_OPTIONS, ModelOptions
from endturn.launch.vllm import start_vllm
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import Source

if TYPE_CHECKING:
    from endturn.engines.transformers.loading import Settings

log = logging.getLogger(__name__)

_INSTALL_VLLM = "Install it with: pip install 'vllm>=0.32,<0.37'"


def engine_without_probing(options: ModelOptions) -> str:
    """What the options say, whatever is installed. It is "auto" if that depends on a GPU."""
    is_gguf = Source(options.model).is_gguf
    if options.engine == "llamacpp" or (options.engine == "auto" and is_gguf):
        check_llamacpp_options(options, is_gguf)
        return "llamacpp"
    if is_gguf and options.engine in ("vllm", "transformers"):
        raise SetupError(f"A GGUF model needs --engine llamacpp, not {options.engine}.")
    if options.llama_server:
        raise SetupError("--llama-server applies to the llamacpp engine, which runs GGUF models.")
    return options.engine


def choose_engine(options: ModelOptions) -> str:
    name = engine_without_probing(options)
    if name == "llamacpp":
        find_program(options.llama_server)  # Before gigabytes are downloaded.
    has_vllm = find_spec("vllm") is not None
    if name == "vllm" and not has_vllm:
        raise SetupError(f"--engine vllm needs the vllm extra. {_INSTALL_VLLM}")
    if name not in ("auto", "vllm", "transformers"):
        return name
    is_on_gpu = has_gpu(for_vllm=has_vllm and name != "transformers")
    if name != "auto":
        return name
    if not is_on_gpu:
        return "transformers"
    if not has_vllm:
        log.warning("vLLM would be faster on this GPU than transformers. %s", _INSTALL_VLLM)
    return "vllm" if has_vllm else "transformers"


async def start_engine(name: str, checkpoint: Checkpoint, options: ModelOptions) -> Engine:
    if name == "llamacpp":
        return await start_llamacpp(checkpoint, options)
    if name == "vllm":
        return await start_vllm(checkpoint, options)
    from endturn.engines.transformers.engine import TransformersEngine

    return TransformersEngine(checkpoint, transformers_settings(options))


def refuse_vllm_options(name: str, options: ModelOptions) -> None:
    options.refuse(LORA_OPTIONS, f"needs --engine vllm, and this is the {name} engine.")
    if len(options.devices) > 1:
        raise SetupError(
            f"--devices: several GPUs need --engine vllm, and this is the {name} engine."
        )
    if options.engine_flags:
        flag = options.engine_flags[0].partition("=")[0]
        advice = " vLLM's own flags need --engine vllm."
        raise UnknownFlagError(flag, f" or of the {name} engine", advice=advice)


def transformers_settings(options: ModelOptions) -> "Settings":
    from endturn.engines.transformers.loading import Settings

    sizes = ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes")
    given = {name: size for name in sizes if (size := getattr(options, name) or 0) > 0}
    return Settings(options.dtype, gpu=next(iter(options.devices), None), **given)
