"""Hints change nothing on a local engine, but a paid service acts on them."""

from collections.abc import Container
from typing import Any

from endturn.core.objections import Objections

_ACTED_ON = frozenset(
    {
        *("user", "safety_identifier", "metadata", "service_tier", "speed"),
        *("verbosity", "prediction", "detail", "description", "cache_control"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "prompt_cache_breakpoint",
    }
)
_SAME_AS = {
    "text.verbosity": "verbosity",
    "text.format.name": "format.name",
    "text.format.description": "format.description",
    "response_format.json_schema.name": "format.name",
    "response_format.json_schema.description": "format.description",
}


class Hints:
    """An engine takes those that it forwards, and the rest are named."""

    def __init__(self, objections: Objections, *, forwards: bool = True) -> None:
        self._objections = objections
        self._forwards = forwards
        self._left = {
            _SAME_AS.get(path) or path.replace(".image_url.", "."): (path, value)
            for path, value in objections.hints.items()
        }

    def peek(self, name: str) -> Any:
        return self._left.get(name, ("", None))[1]

    def take(self, name: str, among: Container[Any] | None = None) -> Any:
        """None if it was not given, or is not `among` the values that the upstream has."""
        value = self.peek(name)
        if value is None or not self._forwards or (among is not None and value not in among):
            return None
        del self._left[name]
        return value

    def name_the_rest(self) -> None:
        for path, _ in self._left.values():
            if path.rpartition(".")[2] in _ACTED_ON:
                self._objections.ignore(path)
