"""What a declaration says of a parameter, beyond its type."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

Situation = Literal["beams", "chat", "grammar", "images", "one message", "stream"]
"""What may rule a parameter out. A dialect whose reply is "one message" has no choices."""


@dataclass(frozen=True, slots=True)
class About:
    meaning: str
    aliases: tuple[str, ...] = ()
    needs: str | None = None
    """Another parameter, without which this one does nothing."""
    flag: str | None = None
    """How to start the vllm engine so that it applies this one."""
    instead: str | None = None
    """Set on a parameter that cannot work over HTTP: the nearest thing that does."""
    by: Literal["engine", "server", "logprobs"] = "engine"
    """Who applies it: an engine that lists it, the server over any local engine, or the server
    over one that gives logprobs."""
    default: Literal["replaced", "added to"] | None = None
    """What a request's value does to the operator's. Without this there can be no default, since
    it would change the shape of a reply that a client expects."""
    not_with: Set[Situation] = frozenset()
    matters: bool = True
    """False if the answer is as good without it."""
    token_ids: bool = False
    """It holds token ids, which must be in the model's vocabulary."""

    @property
    def description(self) -> str:
        advice = f"Needs `{self.flag}`." if self.flag else self.instead
        return f"{self.meaning} {advice}" if advice else self.meaning
