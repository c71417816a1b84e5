"""Describe and check a model that loads on demand, from its checkpoint's small files."""

from pathlib import Path

from endturn.backends.adapters import AdapterFolder
from endturn.backends.borrowed import Borrowed
from endturn.backends.models import ServedModel, served_names
from endturn.backends.unloaded import UnloadedBackend, UnloadedHandlers
from endturn.core.errors import SetupError
from endturn.core.request import Task
from endturn.generation.prepare.parameters import as_defaults
from endturn.launch.backend import probe
from endturn.launch.checkpoint import adapter_folders
from endturn.launch.checks import check_against_task, check_options
from endturn.launch.engines import llamacpp_context, transformers_settings
from endturn.launch.fingerprint import fingerprint
from endturn.launch.options import ModelOptions
from endturn.launch.vllm import load_parser_plugin, vllm_arguments
from endturn.model.checkpoint import Checkpoint
from endturn.model.weights import check_weight_files

_WEIGHTS = (".safetensors", ".bin", ".pt")


def describe_model(given: ModelOptions) -> ServedModel:
    """Return the model with a stand-in for its backend, or raise what its start would raise."""
    check_options(given)
    load_parser_plugin(given)
    options, checkpoint, policy = probe(given)
    if checkpoint.source.is_folder:
        _check_weights(checkpoint.folder, options)
    tasks, context_length = _expected(checkpoint, options)
    if not tasks:
        raise SetupError("vLLM runs this model for no task that endturn has a route for.")
    borrows_all = tasks[0] != "generate" and (tasks[0] != checkpoint.task or tasks[0] == "pool")
    check_against_task("pool" if borrows_all else tasks[0], options)

    backend = UnloadedBackend(options.engine)
    backend.task, backend.checkpoint, backend.context_length = tasks[0], checkpoint, context_length
    backend.max_sequences = options.max_num_seqs or backend.max_sequences
    backend.defaults = as_defaults(policy.sampling_defaults)
    backend.adapters = tuple(adapter_folders(options))
    backend.takes_routing = options.engine == "vllm" and tasks[0] == "generate"
    names = served_names(options.served_model_name, options.model)
    model = ServedModel(backend, names, fingerprint(given))
    if options.runtime_lora_dir:
        folder = Path(options.runtime_lora_dir).expanduser()
        model.adapter_folder = AdapterFolder(backend, folder, options.max_runtime_loras)
    if options.engine == "vllm":
        switches = ["--enable-tokenizer-info-endpoint"] * options.enable_tokenizer_info_endpoint
        handlers = UnloadedHandlers(model.name, switches)
        lent = [task for task in tasks if borrows_all or not model.can(task)]
        model.borrowed = Borrowed(handlers, lent, policy.media, options.max_audio_seconds)
    return model


def _check_weights(folder: Path, options: ModelOptions) -> None:
    check_weight_files(folder)
    has_own_loader = any(flag.startswith("--load-format") for flag in options.engine_flags)
    if not (has_own_loader or any(file.suffix in _WEIGHTS for file in folder.iterdir())):
        raise SetupError(f"'{folder}' has no weights. Copy or download the checkpoint again.")


def _expected(checkpoint: Checkpoint, options: ModelOptions) -> tuple[tuple[Task, ...], int]:
    """Return the tasks and the context length that the engine will give the model."""
    if options.engine == "llamacpp":
        return (checkpoint.task,), llamacpp_context(checkpoint, options)
    if options.engine == "transformers":
        from endturn.engines.transformers.loading import context_length

        return (checkpoint.task,), context_length(checkpoint, transformers_settings(options))
    args = vllm_arguments(checkpoint, options)  # This sets variables that vLLM reads on import.
    from endturn.engines.vllm.startup.expected import expected_model

    return expected_model(args)
