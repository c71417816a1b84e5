"""A digest of everything in a model's options that can change its answers."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from endturn.core.errors import SetupError
from endturn.launch.options import ModelOptions
from endturn.launch.upstreams import REMOTE_ENGINES
from endturn.model.files import Source, fetch_small_files

# These are limits, secrets, names and matters of speed. Any other option counts, a new one too.
_NEUTRAL_OPTIONS = {
    *("served_model_name", "download_dir", "hf_token", "devices", "llama_server", "group_member"),
    *("grammar_timeout", "max_grammar_ms_per_token", "max_tool_grammar_bytes"),
    *("max_logprobs_per_request", "max_audio_seconds", "allowed_media_domains"),
    *("max_images", "max_image_bytes", "max_image_pixels", "runtime_lora_dir", "max_runtime_loras"),
    *("token_cache_bytes", "image_cache_bytes", "max_num_seqs", "kv_cache_memory_bytes"),
    *("upstream_key_env", "upstream_timeout", "upstream_retries", "separates_caches"),
}
# An engine's own flag is neutral if its name has one of these parts, or is one of the short ones.
_NEUTRAL_FLAG_PARTS = (
    *("memory", "offload", "swap-space", "block-size", "gpu-blocks", "prefix-caching", "prefill"),
    *("parallel", "distributed", "device", "eager", "compilation", "cudagraph", "optimization"),
    *("batched-tokens", "batch-size", "schedul", "stream-interval", "processor-cache"),
    *("-log-", "metrics", "traces", "tqdm", "max-loras", "max-cpu-loras", "max-logprobs"),
    *("threads", "gpu-layers", "tensor-split", "split-mode", "main-gpu", "mmap", "mlock"),
)
_NEUTRAL_SHORT_FLAGS = ("-tp", "-pp", "-dp", "-ep", "-cc", "-ngl", "-t", "-tb", "-b", "-ub")
# Logs and results that are kept beside a checkpoint are no part of it.
_CHECKPOINT_FILES = (
    *("*config*.json", "modules.json", "*tokens*.json", "tokenizer*", "tekken.json", "vocab*"),
    *("merges.txt", "chat_template*", "*.model", "*.tiktoken", "*.safetensors", "*.bin"),
    "[0-9]_*/*.*",
)
_SAMPLES = 16
_SAMPLE_BYTES = 2**16


def fingerprint(options: ModelOptions) -> str:
    """This loads no model. Defaults are left out, so a release may add an option."""
    unset = ModelOptions()
    given: dict[str, Any] = {
        field.name: value
        for field in fields(options)
        if field.name not in _NEUTRAL_OPTIONS
        and (value := getattr(options, field.name)) not in (getattr(unset, field.name), [])
    }
    if options.engine not in REMOTE_ENGINES:  # Every local engine runs the same model.
        given.pop("engine", None)
    given["model"] = _checkpoint(options.model, options.revision, options)
    given["engine_flags"] = _flags_that_count(options.engine_flags)
    given["lora_modules"] = {n: _checkpoint(at, None, options) for n, at in options.lora_modules}
    if options.tokenizer:
        given["tokenizer"] = _checkpoint(options.tokenizer, options.tokenizer_revision, options)
    for name in given.keys() & {"chat_template", "generation_config", "reasoning_parser_plugin"}:
        given[name] = _on_disk(given[name]) or given[name]
    if options.base_url:  # A login or a query may hold a secret, which can be replaced.
        given["base_url"] = options.base_url.partition("?")[0].rpartition("@")[2].rstrip("/")
    return _digest(given)


def joint_fingerprint(models: Iterable[ModelOptions]) -> str:
    """The names count here, since they decide which model answers a request."""
    return _digest([(fingerprint(each), list(each.served_model_name)) for each in models])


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
    """What the name stands for today: the files at a path, or a commit on the Hub."""
    if found := _on_disk(name):
        return found
    source = Source(name, revision, cache_dir=options.download_dir, token=options.hf_token)
    if options.engine not in REMOTE_ENGINES and not source.is_gguf:
        with suppress(SetupError):  # Loading the model reports it.
            return name, fetch_small_files(source).name
    return name


def _on_disk(name: str) -> tuple[str, dict[str, str]] | None:
    with suppress(OSError, ValueError, RuntimeError):  # A template's text is not even a valid path.
        path = Path(name).expanduser().resolve(strict=True)
        files = [f for each in _CHECKPOINT_FILES for f in path.glob(each) if f.is_file()]
        samples = {str(f.relative_to(path)): _sample(f) for f in files}
        return str(path), {"": _sample(path)} if path.is_file() else samples
    return None


def _sample(path: Path) -> str:
    """Weights take too long to read whole, and training changes them throughout."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
