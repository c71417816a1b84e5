"""What describes a tool-call format, and how calls are read by it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from endturn.model.formats.arguments import (
    LooseJson,
    Markup,
    Schema,
    as_json,
    expect,
    read_json,
    read_members,
)

# A failed attempt may scan the whole reply, so their number is bounded to keep reading linear.
_MAX_FAILURES = 32
_OBJECT = re.compile(r"\s*\{")


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


class CallReader(Protocol):
    def read(
        self, text: str, at: int, schemas: Mapping[str, Schema], *, cut_off: bool
    ) -> tuple[list[ToolCall], int]:
        """The calls that stand at a position and where they end, or ValueError."""


@dataclass(frozen=True, slots=True)
class Syntax:
    """Every way in which models write one call, as patterns."""

    head: str
    """Without a `name` group, a JSON object follows that holds both name and arguments."""
    tail: str = ""
    arguments: Markup | LooseJson | None = None
    """None for JSON."""

    def read(
        self, text: str, at: int, schemas: Mapping[str, Schema], *, cut_off: bool
    ) -> tuple[list[ToolCall], int]:
        head = expect(re.compile(rf"\s*(?:{self.head})"), text, at)
        if (name := head.groupdict().get("name")) is None:
            call, at = _read_envelope(text, head.end())
        else:
            arguments, at = self._read_arguments(text, head.end(), schemas.get(name, {}))
            call = ToolCall(name, arguments)
        if tail := re.compile(rf"\s*(?:{self.tail})").match(text, at):
            return [call], tail.end()
        # The closing marker may be an end token, which never arrives as text.
        if cut_off or text[at:].strip():
            raise ValueError("the call is not closed")
        return [call], len(text)

    def _read_arguments(self, text: str, at: int, schema: Schema) -> tuple[str, int]:
        if self.arguments is None or (
            isinstance(self.arguments, Markup) and _OBJECT.match(text, at)
        ):
            return read_json(text, at)
        return self.arguments.read(text, at, schema)


@dataclass(frozen=True, slots=True)
class CallGrammar:
    """The one way in which a grammar makes a model write calls."""

    head: str
    """Before the arguments. NAME stands for the tool's name and INDEX for a number."""
    triggers: tuple[str, ...]
    """Text without any of these holds no call, unless it begins with an unmarked one."""
    tail: str = ""
    separator: str | None = ""
    """None where a turn holds only one call."""
    openers: tuple[str, ...] = ("",)
    """One of these stands before the first call."""
    closers: tuple[str, ...] = ()
    """These follow the last call, in order. Any may be an end token, so the reply can end there."""
    arguments: Markup | LooseJson | None = None

    @property
    def is_marked(self) -> bool:
        """Otherwise a call is bare JSON, which templates of many formats render."""
        return any(marker in self.openers[0] + self.head for marker in self.triggers)


@dataclass(frozen=True, slots=True)
class ToolFormat:
    name: str
    start: re.Pattern[str]
    """Where the answer gives way to calls. A match is short, since text is held back for it."""
    reader: CallReader
    spelling: CallGrammar | None
    """None where calls can be read but not enforced."""
    aliases: tuple[str, ...] = ()
    """vLLM's names for it."""

    def read(
        self, text: str, schemas: Mapping[str, Schema], *, cut_off: bool = False
    ) -> tuple[list[ToolCall], str]:
        """The well-formed calls to known tools, and all the other text."""
        calls: list[ToolCall] = []
        rest: list[str] = []
        first = self.start.search(text)
        at = first.start() if first else len(text)
        rest.append(text[:at])
        while at < len(text) and len(rest) <= _MAX_FAILURES:
            if found := self._attempt(text, at, schemas, cut_off):
                calls += found[0]
                at = found[1]
            else:
                following = self.start.search(text, at + 1)
                end = following.start() if following else len(text)
                rest.append(text[at:end])
                at = end
        return calls, "".join(rest) + text[at:]

    def _attempt(
        self, text: str, at: int, schemas: Mapping[str, Schema], cut_off: bool
    ) -> tuple[list[ToolCall], int] | None:
        try:
            calls, end = self.reader.read(text, at, schemas, cut_off=cut_off)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None  # Both the text and the schemas can be of any shape.
        usable = all(call.name in schemas and call.arguments.startswith("{") for call in calls)
        return (calls, end) if calls and usable and end > at else None


def _read_envelope(text: str, at: int) -> tuple[ToolCall, int]:
    members, end = read_members(text, at)
    name = json.loads(members.pop("name" if "name" in members else "tool_name"))
    arguments = (members.get("arguments") or members["parameters"]) if members else "{}"
    if arguments.startswith('"'):  # Some models copy the API, where arguments are a string.
        arguments = as_json(json.loads(arguments)) or ""
    return ToolCall(str(name), arguments), end
