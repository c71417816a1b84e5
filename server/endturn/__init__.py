"""An OpenAI-compatible inference server that stops at the end of the turn."""

from importlib.metadata import version

__all__ = ["__version__"]

__version__ = version("endturn")
