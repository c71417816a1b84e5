"""The names that a server answers to, and what stands behind each."""

import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

from endturn.backends.base import Backend
from endturn.errors import NotFoundError, shorten

# A name that a pattern lets in is the caller's text, and every event of a stream repeats it.
_LONGEST_MATCH = 256


class Served(NamedTuple):
    name: str
    """The one that the reply carries."""
    backend: Backend
    adapter: str | None = None


def is_pattern(name: str) -> bool:
    """Brackets are not special, since real names have them."""
    return "*" in name or "?" in name


def served_names(given: Sequence[str], model: str) -> tuple[str, ...]:
    """Plain names before patterns, so the first can be the default and label the metrics."""
    plain = [name for name in given if not is_pattern(name)]
    return (*(plain or [model]), *filter(is_pattern, given))


class Models:
    def __init__(self, backend: Backend, names: Sequence[str]) -> None:
        """`names` are as `served_names` gives them."""
        self._default = Served(names[0], backend)
        plain = [names[0], *(name for name in names if not is_pattern(name))]
        self._by_name = {name: Served(name, backend) for name in plain}
        self._by_name |= {name: Served(name, backend, name) for name in backend.adapters}
        self._patterns = {
            name: re.compile(fnmatch.translate(name.replace("[", "[[]")))
            for name in filter(is_pattern, names[1:])
        }

    @property
    def names(self) -> list[str]:
        """Without the patterns: a client that picks from this list needs a real name."""
        return list(self._by_name)

    def resolve(self, name: str | None) -> Served:
        if not name:
            return self._default
        if served := self._by_name.get(name):
            return served
        if len(name) <= _LONGEST_MATCH and any(p.match(name) for p in self._patterns.values()):
            return self._default._replace(name=name)
        known = ", ".join(f"'{each}'" for each in (*self._by_name, *self._patterns))
        raise NotFoundError(
            "model",
            f"'{shorten(name)}' is not served here. Use {known}, or leave model out.",
            code="model_not_found",
        )
