"""How a thought and an answer are set apart, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    open: str
    close: str
    """Both are empty where a delegate tells the thought from the answer."""
    aliases: tuple[str, ...] = ()
    """vLLM's names for it."""
    reopen: str = ""
    """What stands between a thought and the next message, where a reply is made of messages."""
    before_close: str = ""
    """The whitespace that the template ends a thought with."""
    source: str = "flag"


@dataclass(frozen=True, slots=True)
class Framing:
    """The markers around an answer, which are not part of it."""

    answer_open: str = ""
    answer_close: str = ""
    turn_close: str = ""
    """What follows both an answer and calls, up to the end token."""
    other_opens: tuple[str, ...] = ()
    other_closes: tuple[str, ...] = ()
    """These are read, and never enforced."""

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
