"""How an embedding checkpoint, in sentence-transformers' layout, makes one vector of many."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from endturn.errors import SetupError
from endturn.model.files import read_json
from endturn.request import Task

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_KNOWN = ("Transformer", "Pooling", "Dense", "Normalize")


@dataclass(frozen=True, slots=True)
class Embedder:
    task: ClassVar[Task] = "embed"

    mode: str
    dense: tuple[str, ...]
    """The folder of each layer that follows the pooling."""
    normalize: bool
    max_tokens: int | None
    is_matryoshka: bool
    """It was trained so that the start of a vector is a vector too."""
    sizes: tuple[int, ...]
    """The lengths that it was trained for, if it lists them."""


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
    flagged = [k.removeprefix("pooling_mode_") for k, on in pooling.items() if on is True]
    modes = [_MODES.get(name, name) for name in flagged if f"pooling_mode_{name}" in pooling]
    sizes = tuple(config.get("matryoshka_dimensions") or ())
    return Embedder(
        mode=str(pooling.get("pooling_mode") or "+".join(modes)),
        dense=tuple(path for kind, path in modules if kind == "Dense"),
        normalize="Normalize" in kinds,
        max_tokens=read_json(folder / "sentence_bert_config.json").get("max_seq_length"),
        is_matryoshka=bool(sizes or config.get("is_matryoshka")),
        sizes=sizes,
    )
