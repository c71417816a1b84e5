"""The control tokens of a speech model that is prompted as Whisper is."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from endturn.errors import SetupError
from endturn.model.files import read_json
from endturn.request import Task


@dataclass(frozen=True, slots=True)
class Transcriber:
    task: ClassVar[Task] = "transcribe"

    sample_rate: int
    window_seconds: int
    """The most that it hears at once."""
    max_tokens: int
    start_id: int
    end_id: int
    earlier_text_id: int
    no_timestamps_id: int
    """Every id above it is a timestamp, and the one below says that nobody speaks."""
    languages: Mapping[str, int]
    """By code. A model for English alone has none."""
    tasks: Mapping[str, int]
    suppressed: frozenset[int]


def read_transcriber(
    folder: Path, config: Mapping[str, Any], generation: Mapping[str, Any]
) -> Transcriber | None:
    if not config.get("is_encoder_decoder"):
        return None
    nested = read_json(folder / "processor_config.json").get("feature_extractor", {})
    features = read_json(folder / "preprocessor_config.json") or nested
    if "chunk_length" not in features:
        return None
    try:
        return Transcriber(
            sample_rate=features["sampling_rate"],
            window_seconds=features["chunk_length"],
            max_tokens=config["max_target_positions"],
            start_id=generation["decoder_start_token_id"],
            end_id=config["eos_token_id"],
            earlier_text_id=generation["prev_sot_token_id"],
            no_timestamps_id=generation["no_timestamps_token_id"],
            languages={k.strip("<|>"): i for k, i in (generation.get("lang_to_id") or {}).items()},
            tasks=generation.get("task_to_id") or {},
            suppressed=frozenset(generation.get("suppress_tokens") or ()),
        )
    except KeyError as error:
        raise SetupError(
            f"This checkpoint's task is speech recognition, but its configs have no {error}. "
            "Copy generation_config.json from the model that it was tuned from."
        ) from None
