"""How an embedding checkpoint, in sentence-transformers' layout, makes one vector of many."""

import json
from dataclasses import dataclass
from pathlib import Path

from endturn.errors import SetupError
from endturn.model.files import read_json

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}


@dataclass(frozen=True, slots=True)
class Pooling:
    mode: str
    normalize: bool
    max_tokens: int | None
    other_modules: tuple[str, ...]


def read_pooling(folder: Path) -> Pooling | None:
    """None for a checkpoint that is not an embedding model."""
    listing = folder / "modules.json"
    if not listing.is_file():
        return None
    try:
        paths = {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(listing.read_bytes())}
        config = read_json(folder / paths["Pooling"] / "config.json")
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{listing} does not list a Pooling module.") from None
    flagged = [k.removeprefix("pooling_mode_") for k, on in config.items() if on is True]
    modes = [_MODES.get(name, name) for name in flagged if f"pooling_mode_{name}" in config]
    return Pooling(
        mode=str(config.get("pooling_mode") or "+".join(modes)),
        normalize="Normalize" in paths,
        max_tokens=read_json(folder / "sentence_bert_config.json").get("max_seq_length"),
        other_modules=tuple(paths.keys() - {"Transformer", "Pooling", "Normalize"}),
    )
