"""What can be known of the weights before an engine loads them."""

import fnmatch
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open

from endturn.errors import SetupError, first_line
from endturn.model.files import Source, read_json


def check_weight_files(folder: Path) -> set[str]:
    """Gives the tensors' names, or names a damaged file, which an engine's error would not.

    Only headers are read, and an absent file is left to the engine.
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


def weight_bytes(source: Source, folder: Path) -> int:
    """The size of the files that an engine will load, which need not have been downloaded."""
    sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    if not source.is_folder and not (shards or {"model.safetensors"}) <= sizes.keys():
        with suppress(Exception):  # Offline, what is cached is all that the engine has too.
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
