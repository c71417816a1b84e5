"""What endturn does about a setting of vLLM's front end that it has no counterpart for.

One that would guard the server or change replies stops the start. One that only permits
something, which a caller is then refused by name, or only shapes the log, gets a warning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from endturn.errors import SetupError


@dataclass(frozen=True, slots=True)
class Rule:
    reason: str
    same: tuple[str, ...] = ()
    """The values, in lower case, under which vLLM behaves as endturn does."""
    is_refused: Callable[[str], bool] = lambda _: False

    def apply(self, name: str, value: Any) -> list[str]:
        """The warning, if there is one."""
        text = str(value).strip().lower()
        if text in self.same:
            return []
        if self.is_refused(text):
            raise SetupError(f"{name} cannot be honoured: {self.reason}")
        return [f"{name} has no effect: {self.reason}"]


def warn(reason: str, *same: str) -> Rule:
    return Rule(reason, same)


def stop(reason: str, *same: str) -> Rule:
    return Rule(f"{reason} Remove it.", same, lambda _: True)


def stop_below(least: int, reason: str) -> Rule:
    """For a limit that is fixed here. To vLLM, 0 or less is no limit."""

    def is_tighter(text: str) -> bool:
        return not text.removeprefix("-").isdecimal() or 0 < int(text) < least

    return Rule(reason, (), is_tighter)


def stop_unless_loosened(default: int, reason: str) -> Rule:
    """For a limit that endturn does not have."""
    return stop_below(default, f"{reason} A value below vLLM's own {default} is refused.")
