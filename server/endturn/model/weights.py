"""Check and measure a checkpoint's weight files before an engine loads them."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open

from endturn.core.errors import SetupError, first_line
from endturn.model.files import Source, read_json

_EXPERT_PART = re.compile(r"(.*\.experts)\.(\d+)\.([^.]+)")
_NUMBER = re.compile(r"\.\d+\.")


def check_weight_files(folder: Path) -> set[str]:
    """Return the tensors' names. Raise an error that names a damaged file, as engines do not.

    Only headers are read, and a missing file is left for the engine to report.
    """
    names: set[str] = set()
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    for path in (folder / name for name in sorted(set(shards)) or ["model.safetensors"]):
        if not path.is_file():
            continue
        try:
            with safe_open(path, framework="numpy") as file:
                names.update(file.keys())
        except (SafetensorError, OSError) as error:
            raise SetupError(
                f"The weights in {path} are cut short or damaged ({first_line(error)}). "
                "Copy or download the file again."
            ) from None
    return names


def find_gaps(folder: Path, stored: Set[str]) -> set[str]:
    """Return the tensors that the checkpoint's index or its other tensors show to be missing.

    A gap between layers proves nothing, since a pruned model may have layers without weights.
    """
    return _dropped_from_index(folder, stored) or _gaps_among_experts(stored)


def weight_bytes(source: Source, folder: Path) -> int:
    """Return the size of the files that an engine will load, even before they are downloaded."""
    sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    if not source.is_folder and not (shards or {"model.safetensors"}) <= sizes.keys():
        with suppress(Exception):  # When offline, the engine also has only the cached files.
            info = huggingface_hub.model_info(
                source.name, revision=source.revision, files_metadata=True, token=source.token
            )
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    # Many checkpoints hold the same weights in several formats.
    for patterns in (shards, ["model.safetensors"], ["*.safetensors"], ["pytorch_model*.bin"]):
        names = {name for pattern in patterns for name in fnmatch.filter(sizes, pattern)}
        if total := sum(sizes[name] for name in names if "/" not in name):
            return total
    raise SetupError("the size of its weights is unknown. Give it a --gpu-memory-utilization.")


def _dropped_from_index(folder: Path, stored: Set[str]) -> set[str]:
    """Return the indexed tensors that their own layer lacks although another layer has them.

    The index of a valid checkpoint may still list what was removed on purpose, such as a tied head,
    one buffer of every layer, or a whole layer for speculative decoding.
    """

    def layer(name: str) -> str | None:
        return name[: found.end()] if (found := _NUMBER.search(name)) else None

    listed = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
    layers, kinds = set(map(layer, stored)), {_NUMBER.sub("..", name) for name in stored}
    absent = listed.keys() - stored
    return {name for name in absent if layer(name) in layers and _NUMBER.sub("..", name) in kinds}


def _gaps_among_experts(stored: Set[str]) -> set[str]:
    """Return missing projections. A layer's experts count from 0 and all have the same ones.

    The tensors inside a projection are not compared, since each may be quantised in its own way.
    """
    layers: defaultdict[str, set[tuple[int, str]]] = defaultdict(set)
    for found in filter(None, map(_EXPERT_PART.match, stored)):
        if found.end() < len(found.string):
            layers[found[1]].add((int(found[2]), found[3]))
    return {
        f"{layer}.{number}.{part}"
        for layer, present in layers.items()
        for part in {part for _, part in present}
        for number in range(min(max(present)[0] + 1, len(stored)))
        if (number, part) not in present
    }
