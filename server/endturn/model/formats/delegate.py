"""The interface to an external parser, used for formats that endturn cannot read itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Tools = Sequence[Mapping[str, Any]]
ParsedCalls = Sequence[tuple[str, str]]
"""For each call, the tool's name and the arguments as JSON text."""


class Step(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calling: bool = False
    """A tool call has begun."""


class DelegateParse(Protocol):
    """The parsing of one reply. Either method may raise anything."""

    def step(self, text: str, *, last: bool) -> Step:
        """Take the next piece of the reply, and return what is certain so far."""

    def whole(self, text: str) -> tuple[str, ParsedCalls]:
        """Parse the finished reply into its answer and its calls."""


class DelegateParser(Protocol):
    def start(self, prompt_tail: str, tools: Tools, variables: Mapping[str, Any]) -> DelegateParse:
        """Begin a reply. `variables` are those that the chat template was given."""

    def calls_tag(self, tools: Tools, *, required: bool, parallel: bool) -> dict[str, Any] | None:
        """Return a structural tag for calls, or for text and calls, or None if there is none."""


@dataclass(frozen=True, slots=True)
class Delegate:
    """An external parser, and how it behaves with this checkpoint."""

    parser: DelegateParser
    sample_turn: str
    """A turn as the template writes it. Text that a parser drops is only markup if it is here."""
    reads_reasoning: bool
    leaks_calls: bool
    """The parser streams the start of a call as content, so with tools the answer is held."""


@dataclass(frozen=True, slots=True)
class DelegatedTools:
    """Takes the place of a `ToolFormat` when an external parser reads the calls."""

    name: str
    parser: DelegateParser
    source: str = "vLLM"


def other_words(text: str, known: str) -> list[str]:
    """Return the words of `text`, including those inside markers, that `known` lacks."""
    words = set(re.findall(r"\w+", known))
    return [word for word in re.findall(r"\w+", text) if word not in words]
