"""How a cross-encoder's one logit becomes a score, by sentence-transformers' rules."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from endturn.errors import SetupError
from endturn.model.files import read_json
from endturn.model.tasks.text import TextSettings, read_text_settings
from endturn.request import Task

_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: (1 + math.tanh(logit / 2)) / 2,
    "Tanh": math.tanh,
}


@dataclass(frozen=True, slots=True)
class Scorer:
    task: ClassVar[Task] = "score"

    text: TextSettings
    activation: Callable[[float], float]
    max_tokens: int | None


def read_scorer(folder: Path, architecture: str, config: Mapping[str, Any]) -> Scorer | None:
    labels = len(config.get("id2label") or ()) or config.get("num_labels")
    if not architecture.endswith("ForSequenceClassification") or labels != 1:
        return None
    name = (
        read_json(folder / "config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if not (activation := _ACTIVATIONS.get(name.rpartition(".")[2])):
        raise SetupError(f"Its activation, {name}, is none of {', '.join(_ACTIVATIONS)}.")
    text = read_text_settings(folder, config)
    # Some architectures have more positions than tokens, so the tokenizer's word counts too.
    stated = read_json(folder / "tokenizer_config.json").get("model_max_length")
    tokens = text.max_seq_length or stated or math.inf
    positions = config.get("max_position_embeddings")
    return Scorer(text, activation, positions and int(min(tokens, positions)))
