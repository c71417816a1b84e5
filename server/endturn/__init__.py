"""An OpenAI-compatible inference server that stops at the end of the turn."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endturn.core.chunk import Chunk
    from endturn.core.errors import RequestError, SetupError
    from endturn.core.params import GenerationParams
    from endturn.library import Answer, IgnoredParameterWarning, Model

__all__ = [
    "Answer",
    "Chunk",
    "GenerationParams",
    "IgnoredParameterWarning",
    "Model",
    "RequestError",
    "SetupError",
    "__version__",
]

__version__ = version("endturn")

_HOMES = {
    "Answer": "library",
    "Chunk": "core.chunk",
    "GenerationParams": "core.params",
    "IgnoredParameterWarning": "library",
    "Model": "library",
    "RequestError": "core.errors",
    "SetupError": "core.errors",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `import endturn` costs nothing."""
    if name not in _HOMES:
        raise AttributeError(f"module 'endturn' has no attribute '{name}'")
    return getattr(import_module(f"endturn.{_HOMES[name]}"), name)
