"""Find a checkpoint in a folder or on the Hub, and download the files that are needed."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from endturn.core.errors import SetupError, first_line

_SMALL_FILES = [
    *("*.json", "*.jinja", "merges.txt", "vocab.txt"),
    *("*.model", "tokenizer.model.v*", "*.tiktoken"),
]
# A checkpoint may still load without one of these files, and would then answer differently.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*",
)
MODEL_FILES = (
    *("config.json", "generation_config.json", "modules.json", "[0-9]_*/config.json"),
    *("sentence_*_config.json", "config_sentence_transformers.json"),
)
_URL = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_REPO_AND_QUANT = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w-]+)")


@dataclass(frozen=True, slots=True)
class Source:
    """Where a checkpoint is, as the operator named it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    cache_dir: str | None = None
    token: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @property
    def is_gguf(self) -> bool:
        """Whether the name is a GGUF file, or `repo:quant` on the Hub."""
        if self.is_folder:
            return False
        is_file = self.name.lower().endswith(".gguf")
        return is_file or _REPO_AND_QUANT.fullmatch(self.name) is not None


def refuse_url(name: str) -> None:
    """Refuse a checkpoint in a bucket, which vLLM could stream but endturn cannot read."""
    if url := _URL.match(name):  # The error shows only the scheme, since a URL may hold a secret.
        raise SetupError(
            f"endturn cannot read a checkpoint from {url[0]} URLs. Copy it to a folder or mount "
            "its bucket, and give that folder. For a model on the Hub, give its name."
        )


def fetch_small_files(source: Source, also: Sequence[str] = (), needed: Sequence[str] = ()) -> Path:
    """Return the folder with the configs, tokenizer and template, downloading it if needed.

    If the Hub is unreachable, the cache is used, unless it lacks a `needed` file that the Hub has.
    """
    name = source.name
    refuse_url(name)
    folder = Path(name).expanduser()
    if source.is_folder:
        if source.revision:
            raise SetupError(f"--revision applies to Hub models, and '{name}' is a folder.")
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise SetupError(f"'{name}' is not a folder. Give a checkpoint folder or a Hub name.")
    patterns = [*_SMALL_FILES, *also, *["*.py"] * source.trust_remote_code]
    return _download(source, name, patterns, needed)


def fetch_gguf(source: Source) -> Path:
    """Return the GGUF file, or the first part of a split one, downloading it if needed."""
    refuse_url(source.name)
    if named := _REPO_AND_QUANT.fullmatch(source.name):
        return _download_gguf(source, *named.groups())
    path = Path(source.name).expanduser()
    if not path.is_file():
        raise SetupError(f"'{source.name}' is not a file. Give a GGUF file, or repo:quant.")
    if source.revision:
        raise SetupError(f"--revision applies to Hub models, and '{source.name}' is a file.")
    return path


def _download_gguf(source: Source, repo: str, quant: str) -> Path:
    any_case = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in quant)
    whole, split = f"*[-._]{any_case}.gguf", f"*[-._]{any_case}-?????-of-?????.gguf"
    folder = _download(source, repo, [whole, split], needed=[whole, split])
    found = [*folder.rglob(whole), *folder.rglob(split)]
    # An image projector is often published in the same precision as its model.
    if not (found := [path for path in found if "mmproj" not in path.name]):
        raise SetupError(f"'{repo}' has no GGUF file for the quantisation '{quant}'.")
    # A longer name is a variant of the quantisation.
    return min(found, key=lambda path: (len(path.name), path.name))


def _download(source: Source, name: str, patterns: list[str], needed: Sequence[str]) -> Path:
    snapshot = partial(
        huggingface_hub.snapshot_download,
        name,
        revision=source.revision,
        cache_dir=source.cache_dir,
        token=source.token,
        ignore_patterns=["onnx/*", "original/*", "*mmproj*"],
    )
    try:
        try:
            return Path(snapshot(allow_patterns=patterns))
        except hub_errors.IncompleteSnapshotError:
            return Path(snapshot(allow_patterns=list(needed), local_files_only=True))
    except hub_errors.IncompleteSnapshotError as error:
        missing = re.search(r"missing \((.*?)\)\. ", str(error))
        raise SetupError(
            f"The Hugging Face Hub is out of reach, and the cached '{name}' lacks "
            f"{missing[1] if missing else 'files that it needs'}. Start once with a connection."
        ) from None
    except hub_errors.GatedRepoError:
        raise SetupError(
            f"'{name}' is gated. Accept its terms at https://huggingface.co/{name}, "
            "then set HF_TOKEN."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise SetupError(f"'{name}' has no revision '{source.revision}'.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise SetupError(
            f"'{name}' is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling, or set HF_TOKEN if it is private."
        ) from None
    except (hub_errors.HfHubHTTPError, OSError) as error:
        raise SetupError(
            f"'{name}' is not a folder, and the Hugging Face Hub did not supply it. "
            f"Check the spelling, HF_TOKEN and the network. ({first_line(error)})"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a config file. Most are optional, so a missing file gives an empty dict."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content
