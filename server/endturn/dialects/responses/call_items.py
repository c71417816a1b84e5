"""Write the model's tool calls as output items, each of the kind of tool that was offered."""

import json
import re
from typing import Any

from pydantic_core import from_json

from endturn.dialects.responses.stored import Json
from endturn.dialects.responses.toolbox import INPUT, Address

Event = tuple[str, Json]
"""An event's type without `response.`, and the fields that are particular to it."""

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_LONGEST_OPENING = 128
# The first half of a surrogate pair waits until what follows it is known.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?!d[89ab])[0-9a-f]{4}|\\u[0-9a-f]{4}\\ud[c-f][0-9a-f]{2}'
    r"|\\u[0-9a-f]{4}(?=[^\\]|\\[^u]|\\u[0-9a-f]{4}))*+",
    re.IGNORECASE,
)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class FunctionCallWriter:
    """Turns the fragments of one call's arguments into events and an item's fields."""

    TYPE, FIELD = "function_call", "arguments"

    def __init__(self, address: Address) -> None:
        self._address = address
        self._pieces: list[str] = []

    def begin(self) -> Json:
        """Return the item's fields, before it has any arguments."""
        _, name, namespace = self._address
        return {"name": name, **({"namespace": namespace} if namespace else {}), self.FIELD: ""}

    def extend(self, fragment: str) -> list[Event]:
        self._pieces.append(fragment)
        return [("function_call_arguments.delta", {"delta": fragment})]

    def end(self) -> tuple[list[Event], Json]:
        """Return the last events, and the item's final fields."""
        final = {"arguments": "".join(self._pieces)}
        return [("function_call_arguments.done", {"name": self._address.name, **final})], final


class SearchCallWriter(FunctionCallWriter):
    """Writes a tool search. Its arguments are an object, and are not streamed."""

    TYPE = "tool_search_call"

    def begin(self) -> Json:
        return {"execution": "client", "arguments": {}}

    def extend(self, fragment: str) -> list[Event]:
        self._pieces.append(fragment)
        return []

    def end(self) -> tuple[list[Event], Json]:
        given = _parsed(text := "".join(self._pieces))
        return [], {"arguments": given if isinstance(given, dict) else text}


class CustomCallWriter(FunctionCallWriter):
    """Writes a custom tool's call: the text inside the model's `{"input": "..."}`."""

    TYPE, FIELD = "custom_tool_call", "input"

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._unread = ""
        self._is_inside = False

    def extend(self, fragment: str) -> list[Event]:
        self._unread += fragment
        if not self._is_inside:
            if not (opening := _OPENING.match(self._unread, 0, _LONGEST_OPENING)):
                return []
            self._is_inside, self._unread = True, self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return self._emit(_HALF_CHARACTER.sub("\ufffd", json.loads(f'"{whole[0]}"', strict=False)))

    def end(self) -> tuple[list[Event], Json]:
        events = [] if self._is_inside else self._emit(_input_among(self._unread))
        final = {"input": "".join(self._pieces)}
        return [*events, ("custom_tool_call_input.done", final)], final

    def _emit(self, text: str) -> list[Event]:
        self._pieces.append(text)
        return [("custom_tool_call_input.delta", {"delta": text})] if text else []


def call_writer(address: Address) -> FunctionCallWriter:
    writers = {"custom": CustomCallWriter, "tool_search": SearchCallWriter}
    return writers.get(address.kind, FunctionCallWriter)(address)


def _input_among(arguments: str) -> str:
    """Return the one argument under any name. Other shapes are passed on for the tool to refuse."""
    given = _parsed(arguments)
    if isinstance(given, dict):
        given = given.get(INPUT, next(iter(given.values()), "") if len(given) < 2 else None)
    return given if isinstance(given, str) else arguments


def _parsed(arguments: str) -> Any:
    try:
        return from_json(arguments or "{}", allow_inf_nan=False)
    except ValueError:  # An upstream may pass on whatever its model wrote.
        return arguments
