"""Find a checkpoint's task, and read the settings of embedding, scoring and speech models.

Embedders and cross-encoders follow sentence-transformers' layout, and speech models Whisper's. A
checkpoint for any other task is left to vLLM or refused, so that it is not served as a generator.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from endturn.core.errors import SetupError
from endturn.core.request import Task
from endturn.model.files import read_json

# These are the older pooling flags and their modes, in the order of concatenation.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_KNOWN = ("Transformer", "Pooling", "Dense", "Normalize")
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "Identity": float,
    "Sigmoid": lambda logit: (1 + math.tanh(logit / 2)) / 2,
    "Tanh": math.tanh,
}

_TRY_VLLM = "With --engine vllm, it also serves the other models that vLLM supports."

# transformers names a class after its task, and checkpoints with their own code follow suit.
_OTHER_TASK = re.compile(
    r"For(\w*(?:Classification|MaskedLM|QuestionAnswering|MultipleChoice|PreTraining|CTC|Detection"
    r"|Segmentation|Estimation|Prediction|Retrieval|Ranking|Reward\w*|ToSpeech|ToWaveform))$"
)


class _OtherModulesError(SetupError):
    """A sentence-transformers checkpoint does not pool its tokens' vectors into one."""


@dataclass(frozen=True, slots=True)
class TextSettings:
    """A checkpoint's prompts, and how its texts are tokenized."""

    prompts: Mapping[str, str]
    """The texts that can be put before an input, by name."""
    default_prompt: str
    do_lower_case: bool
    max_seq_length: int | None


def read_text_settings(folder: Path, config: Mapping[str, Any]) -> TextSettings:
    path = folder / "config_sentence_transformers.json"
    saved = read_json(path)
    # vLLM also takes the names of `input_type` from `task_instructions`.
    instructions = config.get("task_instructions")
    prompts = saved.get("prompts") or (instructions if isinstance(instructions, dict) else {})
    if not isinstance(prompts, dict) or not all(isinstance(t or "", str) for t in prompts.values()):
        raise SetupError(f"{path}: prompts must map each name to a text.")
    default = saved.get("default_prompt_name")
    # sentence-transformers gives every embedder a query and a document prompt, empty if unset.
    if default not in (None, "query", "document", *prompts):
        raise SetupError(
            f"{path}: default_prompt_name is '{default}', and no prompt has that name."
        )
    # Early releases named this file after the architecture. The usual name is preferred.
    files = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    module: Mapping[str, Any] = next(filter(None, map(read_json, files)), {})
    return TextSettings(
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=prompts.get(default) or "",
        do_lower_case=bool(module.get("do_lower_case")),
        max_seq_length=module.get("max_seq_length"),
    )


@dataclass(frozen=True, slots=True)
class Embedder:
    """How an embedding model turns the vectors of its tokens into one vector."""

    task: ClassVar[Task] = "embed"

    text: TextSettings
    modes: tuple[str, ...]
    """The pooling modes, whose vectors are concatenated."""
    include_prompt: bool
    """Whether the prompt's tokens are pooled along with the text's."""
    dense: tuple[str, ...]
    """The folder of each layer that follows the pooling."""
    normalize: bool
    truncate_dim: int | None
    """The length to which vectors are truncated, unless a request asks for another."""
    is_matryoshka: bool
    """Whether the model was trained so that a truncated vector is still useful."""
    sizes: tuple[int, ...]
    """The vector lengths that the model was trained for, if it lists them."""

    @property
    def max_tokens(self) -> int | None:
        return self.text.max_seq_length


def read_embedder(folder: Path, config: Mapping[str, Any]) -> Embedder | None:
    listing = folder / "modules.json"
    if not listing.is_file():
        return None
    try:
        modules = [(m["type"].split(".")[-1], m["path"]) for m in json.loads(listing.read_bytes())]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SetupError(f"{listing} is not a list of modules with a type and a path.") from None
    kinds = [kind for kind, _ in modules]
    if kinds == ["Transformer"]:  # This is a cross-encoder.
        return None
    if "Pooling" not in kinds or kinds != [k for known in _KNOWN for k in kinds if k == known]:
        raise (SetupError if "Pooling" in kinds else _OtherModulesError)(
            f"This checkpoint's modules are {', '.join(kinds)}. endturn runs a Transformer and "
            "Pooling, then any Dense layers and Normalize."
        )
    pooling = read_json(folder / dict(modules)["Pooling"] / "config.json")
    modes = _read_modes(pooling)
    dense = tuple(path for kind, path in modules if kind == "Dense")
    for layer in dense:
        if read_json(folder / layer / "config.json").get("use_residual"):
            raise SetupError(f"The layer {layer} sets use_residual, which endturn cannot run.")
    sizes = tuple(config.get("matryoshka_dimensions") or ())
    return Embedder(
        text=read_text_settings(folder, config),
        modes=modes,
        # The last token is the same one with or without the prompt.
        include_prompt=bool(pooling.get("include_prompt", True)) or modes == ("lasttoken",),
        dense=dense,
        normalize="Normalize" in kinds,
        truncate_dim=read_json(folder / "config_sentence_transformers.json").get("truncate_dim"),
        is_matryoshka=bool(sizes or config.get("is_matryoshka")),
        sizes=sizes,
    )


@dataclass(frozen=True, slots=True)
class Scorer:
    """How a cross-encoder turns its single logit into a score."""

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
        raise SetupError(f"The activation {name} is not one of {', '.join(_ACTIVATIONS)}.")
    text = read_text_settings(folder, config)
    # Some architectures have more positions than usable tokens, so the tokenizer's limit counts.
    stated = read_json(folder / "tokenizer_config.json").get("model_max_length")
    tokens = text.max_seq_length or stated or math.inf
    positions = config.get("max_position_embeddings")
    return Scorer(text, activation, positions and int(min(tokens, positions)))


@dataclass(frozen=True, slots=True)
class Transcriber:
    """The audio settings and control tokens of a speech model that is prompted like Whisper."""

    task: ClassVar[Task] = "transcribe"

    sample_rate: int
    window_seconds: int
    """The longest audio that the model takes at once."""
    max_tokens: int
    start_id: int
    end_id: int
    earlier_text_id: int
    no_timestamps_id: int
    """Every id above this one is a timestamp, and the id just below it means "no speech"."""
    languages: Mapping[str, int]
    """The token id for each language code. An English-only model has none."""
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


@dataclass(frozen=True, slots=True)
class OtherHead:
    """A head that only vLLM can run, such as a classifier's. The running engine names its task."""

    task: ClassVar[Task] = "pool"
    max_tokens: ClassVar[None] = None


Head = Embedder | Scorer | Transcriber | OtherHead
"""The settings of a checkpoint that does something other than generate text."""


def read_head(
    folder: Path,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    *,
    any_task: bool = False,
) -> Head | None:
    """Return the checkpoint's head, or None if it generates text.

    A task that endturn does not run itself is refused, unless `any_task` leaves it to vLLM.
    """
    architecture = next(iter(config.get("architectures") or ()), "")
    try:
        head = (
            read_embedder(folder, config)
            or read_scorer(folder, architecture, config)
            or read_transcriber(folder, config, generation_config)
        )
    except _OtherModulesError as error:
        if any_task:
            return OtherHead()
        raise SetupError(f"{error} {_TRY_VLLM}") from None
    if head is None and (task := _other_task(architecture, config)):
        if any_task:
            return OtherHead()
        raise SetupError(
            f"This checkpoint's task is {task} ({architecture}). endturn runs text generation, "
            "embeddings in sentence-transformers' layout, cross-encoders and Whisper's "
            f"transcription itself. {_TRY_VLLM}"
        )
    return head


def _read_modes(pooling: Mapping[str, Any]) -> tuple[str, ...]:
    if not pooling:
        raise SetupError("The pooling's config.json is missing. Download the checkpoint again.")
    flagged = [mode for flag, mode in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    for mode in modes:
        if mode not in _MODES.values():
            raise SetupError(f"The pooling mode {mode} is not one of {', '.join(_MODES.values())}.")
    return modes


def _other_task(architecture: str, config: Mapping[str, Any]) -> str | None:
    if named := _OTHER_TASK.search(architecture):
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", named[1]).lower()
    if config.get("is_encoder_decoder"):
        return "sequence-to-sequence generation"
    if re.fullmatch(r"(?!.*LM).*Model", architecture) and _is_encoder(config.get("model_type")):
        return "feature extraction"
    return None


def _is_encoder(model_type: str | None) -> bool:
    """Whether this is an encoder. A decoder saved without its tied head can still generate."""
    from transformers.models.auto import modeling_auto as auto

    return model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or (
        model_type in auto.MODEL_MAPPING_NAMES
        and model_type not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and model_type not in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
