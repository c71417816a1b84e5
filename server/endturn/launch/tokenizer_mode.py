"""Decide whether a checkpoint needs a tokenizer mode or template of vLLM's, before importing it."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from endturn.core.errors import SetupError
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
    vllm = find_spec("vllm")
    if vllm is None or vllm.origin is None:
        if mode in ("auto", "hf"):
            return None
        raise SetupError(
            f"'{tokenizer.name}' is read with vLLM's tokenizer mode {mode}, and vLLM is not "
            "installed. Install the vllm extra, or name a tokenizer.json with --tokenizer."
        )
    is_native = not config or (is_mistral and (folder / "params.json").is_file())
    # On transformers, a checkpoint's own template is used whether or not vLLM is installed.
    keeps_own = engine == "transformers" and _has_template(folder)
    is_picked = not keeps_own and _is_singled_out(config, Path(vllm.origin).parent)
    if mode == "auto" and not (is_native or is_picked):
        return None
    from endturn.engines.vllm.text.renderers import open_mode

    return open_mode(mode, model, tokenizer)


def fallback_template(engine: str, tokenizer: Source, config: Mapping[str, Any]) -> str | None:
    """Read vLLM's template for this type of model, which suits only vLLM's image processors."""
    vllm, model_type = find_spec("vllm"), config.get("model_type", "")
    if engine not in ("auto", "vllm") or vllm is None or vllm.origin is None:
        return None
    # Importing vLLM takes many seconds, which a model that it does not list can be spared.
    listed = Path(vllm.origin).parent.glob("transformers_utils/chat_templates/*.py")
    if not any(f'"{model_type}"' in file.read_text(encoding="utf-8") for file in listed):
        return None
    from endturn.engines.vllm.text.templates import read_fallback

    return read_fallback(model_type, tokenizer.name)


def _has_template(folder: Path) -> bool:
    in_config = read_json(folder / "tokenizer_config.json").get("chat_template")
    return bool(in_config) or any(folder.glob("chat_template.*"))


def _is_singled_out(config: Mapping[str, Any], package: Path) -> bool:
    """Whether the code in which vLLM picks a mode names this architecture.

    Asking vLLM takes many seconds, so it is asked only where the answer can be other than "hf".
    """
    code = (package / "config" / "model.py").read_text(encoding="utf-8")
    if choice := re.search(r'tokenizer_mode == "auto".*self\.tokenizer_mode = ', code, re.DOTALL):
        code = choice[0]
    return any(f'"{name}"' in code for name in config.get("architectures") or ())
