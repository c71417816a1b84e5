"""The markers around a model's reasoning and around its answer, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    open: str
    close: str
    """`open` and `close` are empty if an external parser finds the reasoning."""
    aliases: tuple[str, ...] = ()
    """vLLM's names for this format."""
    reopen: str = ""
    """The text that starts the next message, if a reply consists of several messages."""
    before_close: str = ""
    """The whitespace that the template writes before `close`."""
    source: str = "flag"


@dataclass(frozen=True, slots=True)
class Framing:
    """The markers around an answer, which are not part of it."""

    answer_open: str = ""
    answer_close: str = ""
    turn_close: str = ""
    """The text between an answer, or calls, and the end token."""
    other_opens: tuple[str, ...] = ()
    other_closes: tuple[str, ...] = ()
    """Variants that the parser accepts and that a grammar never enforces."""

    @property
    def opens(self) -> tuple[str, ...]:
        return _distinct(self.answer_open, *self.other_opens)

    @property
    def closes(self) -> tuple[str, ...]:
        return _distinct(self.answer_close, self.turn_close, *self.other_closes)

    def __bool__(self) -> bool:
        markers = self.answer_open, self.answer_close, self.turn_close
        return any((*markers, *self.other_opens, *self.other_closes))


def _distinct(*markers: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, markers)))
