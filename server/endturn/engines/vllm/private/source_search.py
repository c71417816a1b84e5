"""Search the text of vLLM's source for a model, to avoid the many seconds of importing vLLM.

A match means only that vLLM must be asked. Nothing here may import it.
"""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path


def check() -> None:
    if not _mode_choice():
        raise AttributeError("config/model.py does not choose the tokenizer mode")
    if "model_type" not in _template_registry():
        raise AttributeError("transformers_utils/chat_templates lists no model types")


def may_have_mode(architectures: Iterable[str]) -> bool:
    """Whether the code in which vLLM picks a tokenizer mode names one of these architectures."""
    code = _mode_choice()
    return any(f'"{name}"' in code for name in architectures)


def may_have_template(model_type: str) -> bool:
    """Whether the code that lists vLLM's own chat templates names this type of model."""
    return f'"{model_type}"' in _template_registry()


def _mode_choice() -> str:
    pattern = r'tokenizer_mode == "auto".*self\.tokenizer_mode = '
    found = re.search(pattern, _source("config/model.py"), re.DOTALL)
    return found[0] if found else ""


def _template_registry() -> str:
    return _source("transformers_utils/chat_templates/*.py")


def _source(pattern: str) -> str:
    spec = find_spec("vllm")
    files = Path(spec.origin).parent.glob(pattern) if spec and spec.origin else ()
    return "".join(file.read_text(encoding="utf-8") for file in files)
