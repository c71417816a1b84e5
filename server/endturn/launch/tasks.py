"""Start a model that does something other than generate text."""

from importlib.util import find_spec

from endturn.backends.base import Backend
from endturn.backends.models import TASKS
from endturn.backends.tasks.embedding import EmbeddingBackend
from endturn.backends.tasks.scoring import ScoringBackend
from endturn.engines.base import PoolingEngine
from endturn.errors import SetupError
from endturn.launch.engines import transformers_settings
from endturn.launch.options import LORA_OPTIONS, ModelOptions
from endturn.launch.vllm import start_vllm
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import fetch_small_files
from endturn.model.tasks.embedding import Embedder
from endturn.request import Task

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
        from endturn.engines.transformers.tasks.pooling import TransformersPooling

        engine = TransformersPooling(checkpoint, transformers_settings(options))
    if checkpoint.task == "score":
        return ScoringBackend(checkpoint, engine, truncate)
    return EmbeddingBackend(checkpoint, engine, truncate, options.matryoshka)


async def _open_speech(engine_name: str, checkpoint: Checkpoint, options: ModelOptions) -> Backend:
    if find_spec("av") is None:
        raise SetupError("A speech model needs the audio extra. Install it with: pip install av")
    from endturn.backends.tasks.speech import SpeechBackend

    if engine_name == "vllm":
        engine = await start_vllm(checkpoint, options)
        return SpeechBackend(checkpoint, engine, options.max_audio_seconds)
    from endturn.engines.transformers.tasks.speech import TransformersSpeech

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
