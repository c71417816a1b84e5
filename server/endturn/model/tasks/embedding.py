"""How an embedding checkpoint, in sentence-transformers' layout, makes one vector of many."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from endturn.errors import SetupError
from endturn.model.files import read_json
from endturn.model.tasks.text import TextSettings, read_text_settings
from endturn.request import Task

# The older flags and their modes, in the order in which several modes are concatenated.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_KNOWN = ("Transformer", "Pooling", "Dense", "Normalize")


@dataclass(frozen=True, slots=True)
class Embedder:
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
    """The length to which vectors are cut unless a request asks for another."""
    is_matryoshka: bool
    """It was trained so that the start of a vector is a vector too."""
    sizes: tuple[int, ...]
    """The lengths that it was trained for, if it lists them."""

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
    if kinds == ["Transformer"]:  # A cross-encoder.
        return None
    if "Pooling" not in kinds or kinds != [k for known in _KNOWN for k in kinds if k == known]:
        raise SetupError(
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


def _read_modes(pooling: Mapping[str, Any]) -> tuple[str, ...]:
    if not pooling:
        raise SetupError("The pooling's config.json is missing. Download the checkpoint again.")
    flagged = [mode for flag, mode in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    for mode in modes:
        if mode not in _MODES.values():
            raise SetupError(f"Its pooling mode, {mode}, is none of {', '.join(_MODES.values())}.")
    return modes
