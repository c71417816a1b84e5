"""Decide whether a checkpoint needs a tokenizer mode or template of vLLM's, before importing it."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from endturn.core.errors import SetupError
from endturn.engines.vllm import private
from endturn.model.files import Source, read_json
from endturn.model.tokenizer.loading import Tokenization


def open_tokenizer_mode(
    mode: str,
    engine: str,
    model: Source,
    tokenizer: Source,
    folder: Path,
    config: Mapping[str, Any],
) -> Tokenization | None:
    """Open vLLM's tokenizer and renderer for a checkpoint that needs them, or return None.

    `folder` holds the tokenizer's files.
    """
    is_mistral = (folder / "tekken.json").is_file() or any(folder.glob("tokenizer.model.v*"))
    has_hf_files = any(folder.glob("tokenizer*.json"))
    if mode == "auto" and is_mistral and not has_hf_files:
        mode = "mistral"  # Only this mode knows the checkpoint's BOS, EOS and chat format.
    if mode == "hf" and config:
        return None
    if find_spec("vllm") is None:
        if mode in ("auto", "hf"):
            return None
        raise SetupError(
            f"'{tokenizer.name}' is read with vLLM's tokenizer mode {mode}, and vLLM is not "
            "installed. Install the vllm extra, or name a tokenizer.json with --tokenizer."
        )
    is_native = not config or (is_mistral and (folder / "params.json").is_file())
    # On transformers, a checkpoint's own template is used whether or not vLLM is installed.
    keeps_own = engine == "transformers" and _has_template(folder)
    if mode == "auto" and not is_native:
        search, architectures = _source_search(), config.get("architectures") or ()
        if keeps_own or (search and not search.may_have_mode(architectures)):
            return None
    from endturn.engines.vllm.text.renderers import open_mode

    return open_mode(mode, model, tokenizer)


def fallback_template(engine: str, tokenizer: Source, config: Mapping[str, Any]) -> str | None:
    """Read vLLM's template for this type of model, which suits only vLLM's image processors."""
    if engine not in ("auto", "vllm") or find_spec("vllm") is None:
        return None
    search, model_type = _source_search(), config.get("model_type", "")
    if search and not search.may_have_template(model_type):
        return None
    from endturn.engines.vllm.text.templates import read_fallback

    return read_fallback(model_type, tokenizer.name)


def _has_template(folder: Path) -> bool:
    in_config = read_json(folder / "tokenizer_config.json").get("chat_template")
    return bool(in_config) or any(folder.glob("chat_template.*"))


def _source_search() -> Any:
    return private.load("source_search", "vLLM is imported and asked about every checkpoint")
