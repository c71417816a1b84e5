from typing import Any, NamedTuple


class Lacking(NamedTuple):
    """A field that is known, and that endturn cannot apply."""

    reason: str
    neutral: Any = None
    """A value that asks for what endturn does anyway."""
    matters: bool = True
    """Without it, the caller would not get the answer that was asked for."""
    on_by_default: bool = False
    """It is a switch for which `false` is a request too. A neutral value of True implies this."""

    @property
    def false_asks_for_something(self) -> bool:
        return self.on_by_default or self.neutral is True


def harmless(reason: str, neutral: Any = None) -> Lacking:
    return Lacking(reason, neutral, matters=False)
