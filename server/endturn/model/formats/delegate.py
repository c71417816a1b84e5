"""A parser from elsewhere, which reads the part of a reply whose format we do not know."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Tools = Sequence[Mapping[str, Any]]
ParsedCalls = Sequence[tuple[str, str]]
"""For each call, the tool's name and the arguments as JSON text."""


class ToolCall(NamedTuple):
    name: str
    arguments: str


class Step(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calling: bool = False
    """A tool call has begun."""


class DelegateParse(Protocol):
    """The reading of one reply. Either method may raise anything."""

    def step(self, text: str, *, last: bool) -> Step:
        """What is certain after one more piece of the reply."""

    def whole(self, text: str) -> tuple[str, ParsedCalls]:
        """The answer and the calls of the finished reply."""


class DelegateParser(Protocol):
    def start(self, prompt_tail: str, tools: Tools, variables: Mapping[str, Any]) -> DelegateParse:
        """`variables` are those that the chat template was given."""

    def calls_tag(self, tools: Tools, *, required: bool, parallel: bool) -> dict[str, Any] | None:
        """A structural tag for calls, or for free text and calls. None if it has none."""


@dataclass(frozen=True, slots=True)
class Delegate:
    parser: DelegateParser
    sample_turn: str
    """A turn as the template writes it. Text that a parser drops is framing if it stands here."""
    reads_reasoning: bool
    leaks_calls: bool
    """It streams the start of a call as content, so an answer beside tools must wait."""


@dataclass(frozen=True, slots=True)
class DelegatedTools:
    """Stands for a `ToolFormat` where the delegate reads the calls."""

    name: str
    parser: DelegateParser
    source: str = "vLLM"


def other_words(text: str, known: str) -> list[str]:
    """The words of a text that a sample does not have. Markers count by the words in them."""
    words = set(re.findall(r"\w+", known))
    return [word for word in re.findall(r"\w+", text) if word not in words]
