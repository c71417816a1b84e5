"""Tells vLLM a checkpoint's task and pooling, and reads which tasks it then runs."""

from collections.abc import Collection

from vllm.config import ModelConfig, PoolerConfig
from vllm.config.pooler import SequencePoolingType
from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.core.errors import SetupError
from endturn.core.request import Task
from endturn.model.heads import Embedder, Head, Scorer

_POOLING_TYPES: dict[tuple[str, ...], SequencePoolingType] = {
    ("mean",): "MEAN",
    ("cls",): "CLS",
    ("lasttoken",): "LAST",
}


def set_task(args: AsyncEngineArgs, head: Head | None) -> None:
    """Set vLLM up for the checkpoint's head, unless the operator's flags ask for another task."""
    if not isinstance(head, Embedder | Scorer) or args.runner == "generate":
        return
    args.runner = "pooling"
    asked = args.pooler_config.task if args.pooler_config else None
    if isinstance(head, Embedder) and args.convert != "classify" and asked in (None, "embed"):
        _set_pooling(args, head)


def tasks_of(model: ModelConfig, supported: Collection[str]) -> tuple[Task, ...]:
    """Translate the tasks of a running vLLM into ours, with the main one first."""
    if pooling := model.get_pooling_task(tuple(supported)):
        if pooling == "embed":
            return "embed", "score", "pool"
        if pooling == "classify":
            is_reranker = getattr(model.hf_config, "num_labels", 0) == 1
            return ("score", "classify", "pool") if is_reranker else ("classify", "pool")
        # A vector for each token serves late interaction.
        return ("pool", "score", "embed") if pooling == "token_embed" else ("pool",)
    tasks: list[Task] = []
    if "generate" in supported and not model.is_encoder_decoder:
        tasks.append("generate")
    if "transcription" in supported:
        tasks.append("transcribe")
    return tuple(tasks)


def _set_pooling(args: AsyncEngineArgs, embedder: Embedder) -> None:
    """Set the embedder's pooling type, unless --pooler-config has one, or stop the start.

    Left alone, vLLM uses the architecture's default for a type that it cannot read.
    """
    if embedder.text.default_prompt and not embedder.include_prompt:
        raise SetupError(
            "This checkpoint leaves its default prompt out of the pooling (include_prompt), which "
            "vLLM cannot do. Use --engine transformers."
        )
    config = args.pooler_config = args.pooler_config or PoolerConfig()
    config.seq_pooling_type = config.seq_pooling_type or _POOLING_TYPES.get(embedder.modes)
    if not config.seq_pooling_type:
        raise SetupError(
            f"This checkpoint's pooling is {' and '.join(embedder.modes)}, and vLLM runs only one "
            "of mean, cls and lasttoken. Use --engine transformers."
        )
