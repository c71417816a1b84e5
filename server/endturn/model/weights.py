"""Find a damaged weights file before an engine does, whose error would not name it."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from endturn.errors import SetupError, first_line
from endturn.model.files import read_json


def check_weight_files(folder: Path) -> set[str]:
    """Gives the tensors' names. Only headers are read, and an absent file is left to the engine."""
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
