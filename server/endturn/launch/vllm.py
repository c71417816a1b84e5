"""Turn a model's options into vLLM's arguments, and start its engine."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endturn.backends.models import served_names
from endturn.core.errors import SetupError
from endturn.engines.lifetime import start_step
from endturn.grammar.constraint import COMPILED_CACHE_MIB
from endturn.launch.checkpoint import adapter_folders
from endturn.launch.options import MODEL_OPTIONS, ModelOptions
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import Source

if TYPE_CHECKING:
    from endturn.engines.vllm.engine import VllmEngine
    from endturn.engines.vllm.startup.group import Member


def check_vllm_flags(options: ModelOptions, *, is_headless: bool) -> list[str]:
    """Make the checks of a start that need no checkpoint, and return the warnings."""
    from endturn.engines.vllm.startup.flags import check_flags

    flags, unloads = options.engine_flags, options.idle_timeout is not None
    return check_flags(flags, _settings(options), is_headless=is_headless, unloads=unloads)


def load_parser_plugin(options: ModelOptions) -> None:
    """Run --reasoning-parser-plugin. Call this before `open_checkpoint` looks up parser names."""
    if not (path := options.reasoning_parser_plugin):
        return
    if find_spec("vllm") is None or not Path(path).is_file():
        raise SetupError(f"--reasoning-parser-plugin needs vLLM, and a Python file at '{path}'.")
    from endturn.engines.vllm.startup.flags import import_reasoning_parser

    import_reasoning_parser(path)


def vllm_arguments(checkpoint: Checkpoint, options: ModelOptions) -> Any:
    """Return vLLM's `AsyncEngineArgs`, after setting the variables that vLLM reads on import."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_XGRAMMAR_CACHE_MB", str(COMPILED_CACHE_MIB))
    # A fork would inherit our listening socket, our threads and any CUDA state.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    from endturn.engines.vllm.reasoning import add_reasoning_markers
    from endturn.engines.vllm.startup.flags import parse_flags
    from endturn.engines.vllm.startup.task import set_task

    if (folder := options.runtime_lora_dir) and not Path(folder).expanduser().is_dir():
        raise SetupError(f"--runtime-lora-dir: '{folder}' is not a folder.")
    settings = _settings(options)
    if checkpoint.tokenizer_mode != "hf":  # The engine's grammars need the same vocabulary.
        settings["tokenizer_mode"] = checkpoint.tokenizer_mode
    args = parse_flags(options.engine_flags, settings, unloads=options.idle_timeout is not None)
    set_task(args, checkpoint.head)
    add_reasoning_markers(args, checkpoint)
    return args


async def start_vllm(
    checkpoint: Checkpoint, options: ModelOptions, member: "Member | None"
) -> "VllmEngine":
    def prepare() -> "tuple[type[VllmEngine], Any, dict[str, Path]]":
        args = vllm_arguments(checkpoint, options)
        from endturn.engines.vllm.engine import VllmEngine

        return VllmEngine, args, adapter_folders(options)

    kind, args, adapters = await start_step(prepare)
    return await kind.launch(args, checkpoint.vocab_size, adapters, member)


def _settings(options: ModelOptions) -> dict[str, Any]:
    """Return the options that vLLM must see, under its names for them."""
    if options.devices and any(flag.startswith("--device-ids") for flag in options.engine_flags):
        raise SetupError("--devices and --device-ids are the same setting. Give one.")
    is_folder = Source(options.model).is_folder
    names = served_names(options.served_model_name, options.model)
    settings = {name: getattr(options, name) for name, o in MODEL_OPTIONS.items() if o.forwarded}
    settings |= {
        "model": str(Path(options.model).expanduser()) if is_folder else options.model,
        # This labels the metrics. Left unset, vLLM would show a folder as we spell it.
        "served_model_name": list(names) if options.served_model_name or is_folder else None,
        "enable_lora": True if options.lora_modules or options.runtime_lora_dir else None,
        "device_ids": list(options.devices) or None,
    }
    return {name: value for name, value in settings.items() if value is not None}
