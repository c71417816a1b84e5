"""Turn each model's options into a running backend, making the cheap checks first."""

import asyncio
import logging
import sys
import time
from dataclasses import fields, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endturn.backends.adapters import AdapterFolder
from endturn.backends.base import Backend
from endturn.backends.borrowed import Borrowed, BorrowedBackend
from endturn.backends.embedding import EmbeddingBackend
from endturn.backends.local import LocalBackend, supported_over
from endturn.backends.models import ServedModel, served_names
from endturn.backends.policy import Policy
from endturn.backends.scoring import ScoringBackend
from endturn.core.cache import Cache
from endturn.core.errors import RequestError, SetupError, did_you_mean, first_line
from endturn.core.heap import HEAP
from endturn.core.options import REMOTE_ENGINES
from endturn.engines.base import Engine
from endturn.engines.handlers import HandlerSettings, LendsHandlers
from endturn.engines.lifetime import close_step, start_step
from endturn.generation.prepare.media.limits import MediaPolicy
from endturn.launch.checkpoint import checkpoint_defaults, open_checkpoint, operator_defaults
from endturn.launch.checks import check_against_engine, check_against_task, check_options
from endturn.launch.engines import choose_engine, start_engine
from endturn.launch.fingerprint import fingerprint
from endturn.launch.options import ModelOptions
from endturn.launch.upstreams import open_remote
from endturn.launch.vllm import load_parser_plugin
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import fetch_small_files
from endturn.model.heads import Embedder

if TYPE_CHECKING:
    from endturn.engines.vllm.startup.group import Member

log = logging.getLogger(__name__)

_DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


async def open_model(options: ModelOptions, member: "Member | None" = None) -> ServedModel:
    """Start one model while the event loop goes on serving.

    Any failure is a `SetupError`. Neither that nor a cancellation leaves anything behind.
    """
    await start_step(HEAP.catch_up)  # A model that has just closed makes room first.
    born_at = time.monotonic()
    try:
        return await _open_served(options, member, born_at)
    except asyncio.CancelledError:
        HEAP.collect_soon(born_at)
        raise
    except SetupError as error:
        # The frames of a traceback hold whatever had been loaded.
        failure = error.with_traceback(None)
        failure.__context__ = failure.__cause__ = None
    except Exception as error:  # A checkpoint's own code and each library raise their own types.
        log.exception("Starting %s failed.", options.model)
        failure = SetupError(f"The model did not start: {first_line(error)}")
    await close_step(partial(_free_failed, born_at))
    raise failure


async def open_backend(options: ModelOptions, member: "Member | None" = None) -> Backend:
    """Start one model. `member` links this process to a vLLM engine that others share."""
    if await start_step(partial(check_options, options)) in REMOTE_ENGINES:
        return await open_remote(options, operator_defaults(options), _media_policy(options))
    options, checkpoint, policy = await start_step(partial(probe, options))
    engine = await start_engine(options.engine, checkpoint, options, member)
    try:
        return await start_step(partial(_backend_on, engine, checkpoint, options, policy))
    except BaseException:
        await engine.aclose()
        raise


async def _open_served(
    options: ModelOptions, member: "Member | None", born_at: float
) -> ServedModel:
    await start_step(partial(load_parser_plugin, options))
    backend = await open_backend(options, member)
    backend.born_at = born_at
    try:
        return await start_step(partial(_served, backend, options))
    except BaseException:
        await backend.aclose()
        raise


def _free_failed(born_at: float) -> None:
    HEAP.collect(born_at)
    # Only that engine puts weights in this process, and importing it takes seconds.
    if loading := sys.modules.get("endturn.engines.transformers.loading"):
        loading.empty_device_cache()


def probe(options: ModelOptions) -> tuple[ModelOptions, Checkpoint, Policy]:
    """Choose the engine and read the checkpoint, and make every check that needs no weights."""
    options = replace(options, engine=choose_engine(options))
    check_against_engine(options.engine, options)
    checkpoint = open_checkpoint(options)
    check_against_task(checkpoint.task, options)
    policy = _text_policy(checkpoint, options)
    if isinstance(checkpoint.head, Embedder):
        _fetch_dense_layers(checkpoint, checkpoint.head)
    if checkpoint.task == "transcribe" and find_spec("av") is None:
        raise SetupError("A speech model needs the audio extra. Install it with: pip install av")
    return options, checkpoint, policy


def _served(backend: Backend, options: ModelOptions) -> ServedModel:
    names = served_names(options.served_model_name, options.model)
    model = ServedModel(backend, names, fingerprint(options))
    if options.runtime_lora_dir:
        folder = Path(options.runtime_lora_dir).expanduser()
        model.adapter_folder = AdapterFolder(backend, folder, options.max_runtime_loras)
    if isinstance(backend.engine, LendsHandlers):
        model.borrowed = _borrowed(model, backend.engine, options)
    return model


def _borrowed(model: ServedModel, engine: LendsHandlers, options: ModelOptions) -> Borrowed:
    checkpoint = model.backend.checkpoint
    template = checkpoint.template if checkpoint and options.chat_template else None
    settings = HandlerSettings(
        name=model.name,
        chat_template=template.source if template else None,
        content_format=options.chat_template_content_format,
        template_defaults=dict(options.default_chat_template_kwargs),
        trusts_mm_kwargs=options.trust_request_mm_kwargs,
        has_tokenizer_info=options.enable_tokenizer_info_endpoint,
    )
    borrows_all = isinstance(model.backend, BorrowedBackend)
    tasks = [task for task in engine.tasks if borrows_all or not model.can(task)]
    handlers = engine.handlers(settings)
    return Borrowed(handlers, tasks, _media_policy(options), options.max_audio_seconds)


def _text_policy(checkpoint: Checkpoint, options: ModelOptions) -> Policy:
    known = checkpoint.template.variables if checkpoint.template else set()
    for name in options.default_chat_template_kwargs.keys() - known:
        raise SetupError(
            f"--default-chat-template-kwargs: the chat template does not take '{name}'."
            + did_you_mean(name, known)
        )
    inherited, wanted = checkpoint_defaults(checkpoint, options), operator_defaults(options)
    owner = "checkpoint" if options.generation_config == "auto" else "operator"
    return Policy.from_options(
        options,
        sampling_defaults=inherited | wanted,
        default_sources=dict.fromkeys(inherited, owner) | dict.fromkeys(wanted, "operator"),
        media=_media_policy(options),
    )


def _backend_on(
    engine: Any, checkpoint: Checkpoint, options: ModelOptions, policy: Policy
) -> Backend:
    """Return the backend for the engine's task, which vLLM's flags can change."""
    tasks = engine.tasks if isinstance(engine, LendsHandlers) else (checkpoint.task,)
    if not tasks:
        raise SetupError("vLLM runs this model for no task that endturn has a route for.")
    if tasks[0] == "generate":
        check_against_task("generate", options)
        return _text_backend(engine, replace(checkpoint, head=None), options, policy)
    if tasks[0] != checkpoint.task or checkpoint.task == "pool":
        check_against_task("pool", options)  # The handlers apply no option of our own tasks.
        return BorrowedBackend(checkpoint, engine, tasks[0])
    if checkpoint.task == "transcribe":
        from endturn.backends.speech import SpeechBackend

        return SpeechBackend(checkpoint, engine, options.max_audio_seconds)
    if checkpoint.task == "score":
        return ScoringBackend(checkpoint, engine, options.truncate_prompt_tokens)
    return EmbeddingBackend(checkpoint, engine, options.truncate_prompt_tokens, options.matryoshka)


def _text_backend(
    engine: Engine, checkpoint: Checkpoint, options: ModelOptions, policy: Policy
) -> Backend:
    try:
        backend = LocalBackend(checkpoint, engine, policy)
        for name in operator_defaults(options).keys() - supported_over(engine.capabilities.params):
            raise RequestError(name, f"the {options.engine} engine cannot apply it.")
    except RequestError as error:
        raise SetupError(f"--sampling-defaults: {error}") from None
    return backend


def _media_policy(options: ModelOptions) -> MediaPolicy:
    if options.media_io_kwargs and options.engine != "vllm":
        log.warning("--media-io-kwargs has no effect: only the vllm engine samples video frames.")
    return MediaPolicy(
        Cache("images", options.image_cache_bytes),
        [host.lower() for host in options.allowed_media_domains],
        **{f.name: getattr(options, f.name) for f in fields(MediaPolicy) if f.name[:4] == "max_"},
    )


def _fetch_dense_layers(checkpoint: Checkpoint, embedder: Embedder) -> None:
    """Fetch the dense layers' weights. Without them, vLLM skips a layer and gives other vectors."""
    for layer in embedder.dense:
        paths = [f"{layer}/{name}" for name in _DENSE_WEIGHTS]
        if not any((fetch_small_files(checkpoint.source, [p], [p]) / p).is_file() for p in paths):
            raise SetupError(f"{paths[0]} is missing. Copy or download the checkpoint again.")
