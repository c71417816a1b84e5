from typing import Any, NamedTuple


class Lacking(NamedTuple):
    """A field that is known, and that endturn cannot apply."""

    reason: str
    neutral: Any = None
    """A value that asks for what endturn does anyway."""
    matters: bool = True
    """Without it, the caller would not get the answer that was asked for."""


def harmless(reason: str, neutral: Any = None) -> Lacking:
    return Lacking(reason, neutral, matters=False)
