"""Find a checkpoint's task, so that none is served as something it is not."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from endturn.errors import SetupError
from endturn.model.tasks.embedding import Embedder, read_embedder
from endturn.model.tasks.scoring import Scorer, read_scorer
from endturn.model.tasks.speech import Transcriber, read_transcriber

Head = Embedder | Scorer | Transcriber
"""Of a checkpoint that does something other than generate text."""

# transformers names a class after its task, and checkpoints with their own code follow suit.
_OTHER_TASK = re.compile(
    r"For(\w*(?:Classification|MaskedLM|QuestionAnswering|MultipleChoice|PreTraining|CTC|Detection"
    r"|Segmentation|Estimation|Prediction|Retrieval|Ranking|Reward\w*|ToSpeech|ToWaveform))$"
)


def read_head(
    folder: Path, config: Mapping[str, Any], generation_config: Mapping[str, Any]
) -> Head | None:
    architecture = next(iter(config.get("architectures") or ()), "")
    head = (
        read_embedder(folder, config)
        or read_scorer(folder, architecture, config)
        or read_transcriber(folder, config, generation_config)
    )
    if head is None and (task := _other_task(architecture, config)):
        raise SetupError(
            f"This checkpoint's task is {task} ({architecture}). endturn serves text generation, "
            "embeddings in sentence-transformers' layout, cross-encoders and transcription."
        )
    return head


def _other_task(architecture: str, config: Mapping[str, Any]) -> str | None:
    if named := _OTHER_TASK.search(architecture):
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", named[1]).lower()
    if config.get("is_encoder_decoder"):
        return "sequence-to-sequence generation"
    if re.fullmatch(r"(?!.*LM).*Model", architecture) and _is_encoder(config.get("model_type")):
        return "feature extraction"
    return None


def _is_encoder(model_type: str | None) -> bool:
    """A decoder that was saved without its head still generates, if the two share weights."""
    from transformers.models.auto import modeling_auto as auto

    return model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or (
        model_type in auto.MODEL_MAPPING_NAMES
        and model_type not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and model_type not in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
