"""Compute a digest of everything in a model's options that can change its answers."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from endturn.core.errors import SetupError
from endturn.core.options import REMOTE_ENGINES
from endturn.launch.options import MODEL_OPTIONS, ModelOptions
from endturn.model.files import Source, fetch_small_files

# An engine's own flag changes no answer if its name has one of these parts, or is one of the short
# flags below.
_NEUTRAL_FLAG_PARTS = (
    *("memory", "offload", "swap-space", "block-size", "gpu-blocks", "prefix-caching", "prefill"),
    *("parallel", "distributed", "device", "eager", "compilation", "cudagraph", "optimization"),
    *("batched-tokens", "batch-size", "schedul", "stream-interval", "processor-cache"),
    *("-log-", "metrics", "traces", "tqdm", "max-loras", "max-cpu-loras", "max-logprobs"),
    *("threads", "gpu-layers", "tensor-split", "split-mode", "main-gpu", "mmap", "mlock"),
)
_NEUTRAL_SHORT_FLAGS = ("-tp", "-pp", "-dp", "-ep", "-cc", "-ngl", "-t", "-tb", "-b", "-ub")
# These flags say where one replica runs and whom it talks to.
_REPLICA_FLAG_PARTS = (
    *("kv-events", "kv-transfer", "ec-transfer", "master-", "node-rank", "nnodes", "numa"),
    *("sleep-mode", "profiler"),
)
# Only these files count, since people keep logs and results in a checkpoint's folder too.
_CHECKPOINT_FILES = (
    *("*config*.json", "modules.json", "*tokens*.json", "tokenizer*", "tekken.json", "vocab*"),
    *("merges.txt", "chat_template*", "*.model", "*.tiktoken", "*.safetensors", "*.bin"),
    "[0-9]_*/*.*",
)
_SAMPLES = 16
_SAMPLE_BYTES = 2**16


class _OnDisk(NamedTuple):
    path: str
    samples: dict[str, str]
    """A digest of each of its files."""


def fingerprint(options: ModelOptions) -> str:
    """Return two digests with a space between, without loading the model.

    The first is the same on every replica, wherever its files are. The second is for this machine,
    and is what batches from store formats 3 and 4 have recorded.
    """
    given = _settings(options)
    flags = given["engine_flags"].items()
    common = {name: v for name, v in flags if not any(part in name for part in _REPLICA_FLAG_PARTS)}
    return f"{_digest(_without_paths(given | {'engine_flags': common}))} {_digest(given)}"


def joint_fingerprint(models: Iterable[ModelOptions]) -> str:
    """Return one digest of several models. Their names count, since a name picks the model."""
    return _digest([(_digest(_settings(each)), list(each.served_model_name)) for each in models])


def _settings(options: ModelOptions) -> dict[str, Any]:
    """Return what can change the model's answers.

    Options at their defaults are left out, so a release that adds an option keeps the digest.
    """
    given = {n: value for n, value in options.given().items() if MODEL_OPTIONS[n].changes_answers}
    given |= {n: _on_disk(v) or v for n, v in given.items() if MODEL_OPTIONS[n].type.is_path}
    if options.engine not in REMOTE_ENGINES:  # Every local engine runs the same model.
        given.pop("engine", None)
    given["model"] = _checkpoint(options.model, options.revision, options)
    given["engine_flags"] = _flags_that_count(options.engine_flags)
    given["lora_modules"] = {n: _checkpoint(at, None, options) for n, at in options.lora_modules}
    if options.tokenizer:
        given["tokenizer"] = _checkpoint(options.tokenizer, options.tokenizer_revision, options)
    if options.base_url:  # A login or a query may hold a secret, which changes no answer.
        given["base_url"] = options.base_url.partition("?")[0].rpartition("@")[2].rstrip("/")
    return given


def _without_paths(value: Any) -> Any:
    if isinstance(value, _OnDisk):
        return value.samples or value.path
    if isinstance(value, dict):
        return {name: _without_paths(each) for name, each in value.items()}
    return value


def _flags_that_count(words: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha():
            name, _, value = word.partition("=")
            flags[name] = [value] if value else []
        else:
            flags.setdefault(name, []).append(word)
    return {
        name: values
        for name, values in flags.items()
        if name.partition(".")[0] not in _NEUTRAL_SHORT_FLAGS
        and not any(part in name for part in _NEUTRAL_FLAG_PARTS)
    }


def _checkpoint(name: str, revision: str | None, options: ModelOptions) -> Any:
    """Return what the name stands for at present: the files at a path, or a commit on the Hub."""
    if found := _on_disk(name):
        return found
    source = Source(name, revision, cache_dir=options.download_dir, token=options.hf_token)
    if options.engine not in REMOTE_ENGINES and not source.is_gguf:
        with suppress(SetupError):  # Loading the model reports the error.
            return name, fetch_small_files(source).name
    return name


def _on_disk(name: str) -> _OnDisk | None:
    """Return a path and a digest of each of its files, or None if the name is not a path."""
    with suppress(OSError, ValueError, RuntimeError):  # A template's text is not even a valid path.
        path = Path(name).expanduser().resolve(strict=True)
        files = [f for each in _CHECKPOINT_FILES for f in path.glob(each) if f.is_file()]
        samples = {str(f.relative_to(path)): _sample(f) for f in files}
        return _OnDisk(str(path), {"": _sample(path)} if path.is_file() else samples)
    return None


def _sample(path: Path) -> str:
    """Hash evenly spaced pieces of a file. Weights are large, and training changes all of them."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
