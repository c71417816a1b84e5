"""Makes vLLM's task and pooling match the checkpoint's, which decide the routes that are served."""

import copy

from vllm.config import PoolerConfig, VllmConfig
from vllm.config.pooler import SequencePoolingType
from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.core.errors import SetupError
from endturn.core.request import Task
from endturn.engines.vllm.startup.flags import naming_refusals
from endturn.model.heads import Embedder

_CONVERT = {"embed": "embed", "score": "classify"}
_SCORE_TYPE = {"embed": "bi-encoder", "score": "cross-encoder"}
_POOLING_TYPES: dict[tuple[str, ...], SequencePoolingType] = {
    ("mean",): "MEAN",
    ("cls",): "CLS",
    ("lasttoken",): "LAST",
}
_WHAT_POOLS = (
    "endturn takes the task from the checkpoint's files: an embedder has sentence-transformers' "
    "modules.json, and a reranker is a sequence classifier with one label."
)


def set_task(args: AsyncEngineArgs, task: Task) -> None:
    """Set the runner for the checkpoint's task, or stop at a flag that asks for another task."""
    runner = "pooling" if task in _CONVERT else "generate"
    if args.runner not in ("auto", runner):
        raise _conflict(f"--runner {args.runner}", task)
    if args.convert not in ("auto", "none", _CONVERT.get(task)):
        raise _conflict(f"--convert {args.convert}", task)
    if runner == "pooling":
        args.runner = runner
    overrides = args.hf_overrides if isinstance(args.hf_overrides, dict) else {}
    if args.hf_config_path or "architectures" in overrides:
        # Only vLLM knows which of its model classes the other architecture stands for.
        with naming_refusals(vars(args)):
            model = copy.deepcopy(args).create_model_config()
        if model.runner_type != runner or (
            runner == "pooling" and model.score_type != _SCORE_TYPE[task]
        ):
            raise _conflict("--hf-config-path" if args.hf_config_path else "--hf-overrides", task)


def refuse_unasked_pooling(args: AsyncEngineArgs, config: VllmConfig) -> None:
    """Stop the start if vLLM would run a checkpoint as a pooling model while we offer chat."""
    model = config.model_config
    if model.runner_type == "pooling" and args.runner != "pooling":
        raise SetupError(
            f"vLLM runs {model.architectures[0]} as a pooling model, which cannot generate text. "
            f"{_WHAT_POOLS} If this one does generate, use --engine transformers."
        )


def set_pooling(args: AsyncEngineArgs, embedder: Embedder) -> None:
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


def _conflict(flag: str, task: Task) -> SetupError:
    return SetupError(
        f"{flag} gives vLLM another task than this checkpoint's, which is to {task}. "
        f"{_WHAT_POOLS} Remove the flag, or serve such a checkpoint."
    )
