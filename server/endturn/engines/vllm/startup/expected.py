"""Reads from a model's config what vLLM will run it as, before any weight loads."""

import copy

from vllm.config import ModelConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.core.request import Task
from endturn.engines.vllm.startup.flags import naming_refusals
from endturn.engines.vllm.startup.task import tasks_of

_POOLING_TASKS = {
    "bi-encoder": ("embed", "token_embed"),
    "cross-encoder": ("classify", "token_classify"),
    "late-interaction": ("token_embed",),
}


def expected_model(args: AsyncEngineArgs) -> tuple[tuple[Task, ...], int]:
    """Return the model's tasks and context length, which only a running engine knows for sure."""
    with naming_refusals(vars(args)):
        model = copy.deepcopy(args).create_model_config()
    return tasks_of(model, _supported(model)), model.max_model_len


def _supported(model: ModelConfig) -> tuple[str, ...]:
    if model.pooler_config:
        if asked := model.pooler_config.task:
            return (asked,)
        if any("ForTokenClassification" in name for name in model.architectures):
            return ("token_classify",)
        return _POOLING_TASKS.get(model.score_type, ("embed",))
    info, _ = model.registry.inspect_model_cls(model.architectures, model)
    if info.supports_transcription_only:
        return ("transcription",)
    return ("generate", "transcription") if info.supports_transcription else ("generate",)
