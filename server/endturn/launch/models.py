"""Start all of a server's models."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from endturn.backends.adapters import AdapterFolder
from endturn.backends.base import Backend
from endturn.backends.models import Models, ServedModel, served_names
from endturn.core.errors import SetupError
from endturn.engines.vllm.signals import release_engines
from endturn.launch.backend import open_backend
from endturn.launch.fingerprint import fingerprint
from endturn.launch.gpu_memory import share_memory
from endturn.launch.options import ModelOptions, about_model
from endturn.launch.vllm import load_parser_plugin

if TYPE_CHECKING:
    from endturn.engines.vllm.startup.group import Member


async def open_models(wanted: Sequence[ModelOptions], member: "Member | None" = None) -> Models:
    """Start the models one after another, since vLLM sizes its cache by watching free memory."""
    is_one = len(wanted) == 1
    opened: list[ServedModel] = []
    try:
        for options in wanted if is_one else share_memory(wanted):
            with about_model(None if is_one else options.model):
                load_parser_plugin(options)
                opened.append(_served(await open_backend(options, member), options))
    except SetupError:
        release_engines()
        await Models(*opened).aclose()
        raise
    return Models(*opened)


def _served(backend: Backend, options: ModelOptions) -> ServedModel:
    names = served_names(options.served_model_name, options.model)
    model = ServedModel(backend, names, fingerprint(options))
    if options.runtime_lora_dir:
        folder = Path(options.runtime_lora_dir).expanduser()
        model.adapter_folder = AdapterFolder(backend, folder, options.max_runtime_loras)
    return model
