"""Everything from a model's name to a backend, with the cheap checks first."""
# MERGED: Start a model that does something other than generate text.

from dataclasses import replace
from importlib.util import find_spec

from endturn.backends.base import Backend
from endturn.backends.embedding import EmbeddingBackend
from endturn.backends.local import LocalBackend, supported_over
from endturn.backends.models import TASKS
from endturn.backends.policy import Policy
from endturn.backends.scoring import ScoringBackend
from endturn.core.cache import Cache
from endturn.core.errors import RequestError, SetupError, did_you_mean
from endturn.core.request import Task
from endturn.engines.base import PoolingEngine
from endturn.generation.prepare.images import ImagePolicy
from endturn.launch.checkpoint import checkpoint_defaults, open_checkpoint, operator_defaults
from endturn.launch.engines import (
    choose_engine,
    refuse_vllm_options,
    start_engine,
    transformers_settings,
)
from endturn.launch.options import LORA_OPTIONS, ModelOptions
from endturn.launch.upstreams import REMOTE_ENGINES, open_remote, refuse_upstream_options
from endturn.launch.vllm import start_vllm
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import fetch_small_files
from endturn.model.heads import Embedder


async def open_backend(options: ModelOptions) -> Backend:
    wanted = operator_defaults(options)
    if options.engine in REMOTE_ENGINES:
        return await open_remote(options, wanted, _image_policy(options))
    refuse_upstream_options(options)
    engine_name = choose_engine(options)
    if engine_name == "transformers":
        refuse_vllm_options(engine_name, options)
    checkpoint = open_checkpoint(replace(options, engine=engine_name))
    refuse_options_of_other_tasks(checkpoint.task, options)
    if checkpoint.head:
        return await open_task(engine_name, checkpoint, options)
    _check_template_kwargs(checkpoint, options)
    inherited = checkpoint_defaults(checkpoint, options)
    owner = "checkpoint" if options.generation_config == "auto" else "operator"
    policy = Policy(
        sampling_defaults=inherited | wanted,
        default_sources=dict.fromkeys(inherited, owner) | dict.fromkeys(wanted, "operator"),
        template_kwargs=options.default_chat_template_kwargs,
        grammar_timeout=options.grammar_timeout,
        grammar_ms_per_token=options.max_grammar_ms_per_token,
        max_tool_grammar_bytes=options.max_tool_grammar_bytes,
        token_cache_bytes=options.token_cache_bytes,
        images=_image_policy(options),
        max_logprobs=options.max_logprobs_per_request,
        trusts_processor_kwargs=options.trust_request_mm_kwargs,
    )
    engine = await start_engine(engine_name, checkpoint, options)
    try:
        backend = LocalBackend(checkpoint, engine, policy)
        for name in wanted.keys() - supported_over(engine.capabilities.params):
            raise RequestError(name, f"the {engine_name} engine cannot apply it.")
    except RequestError as error:
        await engine.aclose()
        raise SetupError(f"--sampling-defaults: {error}") from None
    return backend


def _image_policy(options: ModelOptions) -> ImagePolicy:
    return ImagePolicy(
        [host.lower() for host in options.allowed_media_domains],
        options.max_images,
        options.max_image_bytes,
        options.max_image_pixels,
        Cache("images", options.image_cache_bytes),
    )


def _check_template_kwargs(checkpoint: Checkpoint, options: ModelOptions) -> None:
    known = checkpoint.template.variables if checkpoint.template else set()
    for name in options.default_chat_template_kwargs.keys() - known:
        raise SetupError(
            f"--default-chat-template-kwargs: the chat template does not take '{name}'."
            + did_you_mean(name, known)
        )


_TASKS_OF_OPTION: dict[str, tuple[Task, ...]] = {
    **dict.fromkeys((*LORA_OPTIONS, "sampling_defaults"), ("generate",)),
    "truncate_prompt_tokens": ("embed", "score"),
    "matryoshka": ("embed",),
}
_DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def refuse_options_of_other_tasks(task: Task, options: ModelOptions) -> None:
    for name, tasks in _TASKS_OF_OPTION.items():
        if task not in tasks:
            verbs = " or ".join(TASKS[each].verb for each in tasks)
            options.refuse([name], f"applies to models that {verbs}.")


async def open_task(engine_name: str, checkpoint: Checkpoint, options: ModelOptions) -> Backend:
    if checkpoint.task == "transcribe":
        return await _open_speech(engine_name, checkpoint, options)
    truncate = options.truncate_prompt_tokens
    if isinstance(checkpoint.head, Embedder):
        _fetch_dense_layers(checkpoint, checkpoint.head)
    if engine_name == "vllm":
        engine: PoolingEngine = await start_vllm(checkpoint, options)
    else:
        from endturn.engines.transformers.encoders import TransformersPooling

        engine = TransformersPooling(checkpoint, transformers_settings(options))
    if checkpoint.task == "score":
        return ScoringBackend(checkpoint, engine, truncate)
    return EmbeddingBackend(checkpoint, engine, truncate, options.matryoshka)


async def _open_speech(engine_name: str, checkpoint: Checkpoint, options: ModelOptions) -> Backend:
    if find_spec("av") is None:
        raise SetupError("A speech model needs the audio extra. Install it with: pip install av")
    from endturn.backends.speech import SpeechBackend

    if engine_name == "vllm":
        engine = await start_vllm(checkpoint, options)
        return SpeechBackend(checkpoint, engine, options.max_audio_seconds)
    from endturn.engines.transformers.encoders import TransformersSpeech

    settings = transformers_settings(options)
    return SpeechBackend(
        checkpoint, TransformersSpeech(checkpoint, settings), options.max_audio_seconds
    )


def _fetch_dense_layers(checkpoint: Checkpoint, embedder: Embedder) -> None:
    """vLLM would leave out a layer that has no weights, and give other vectors."""
    for layer in embedder.dense:
        paths = [f"{layer}/{name}" for name in _DENSE_WEIGHTS]
        if not any((fetch_small_files(checkpoint.source, [p], [p]) / p).is_file() for p in paths):
            raise SetupError(f"{paths[0]} is missing. Copy or download the checkpoint again.")
