"""Decide whether a server has a batch's models.

The server that accepts a batch records the fingerprint behind each of its own names. Whoever first
reads the input keeps those of the names that the lines use. These are the batch's needs, and any
server that meets them may run it, whatever other models it has.
"""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import quote

from endturn.backends.models import Models, is_pattern
from endturn.core.errors import RequestError
from endturn.core.request import Task

Fingerprints = Mapping[str, str | None]
"""The fingerprint behind each name, or None if no model is known for it.

The empty name stands for the lines that name no model.
"""


@dataclass(frozen=True, slots=True)
class Offer:
    """The models that a server has at this moment for a batch's key and its endpoint's task."""

    models: Models
    task: Task | None

    def fingerprints(self) -> Fingerprints:
        """Return what each name and pattern stands for."""
        names = (*self.models.names, *(each for model in self.models for each in model.patterns))
        return {"": self._behind("")} | {n: found for n in names if (found := self._behind(n))}

    def lacking(self, needs: Fingerprints) -> list[str]:
        """Return the names that stand for another model here, or for none."""
        return [name for name, need in needs.items() if self.name_for(name, need) is None]

    def name_for(self, name: str, need: str | None) -> str | None:
        """Return the name under which a line gets the model that it needs, if there is one.

        A line that names no model keeps its model even where that is not the only one.
        """
        if not need or _is_same(need, self._behind(name)):
            return name
        others = () if name else self.models.names
        return next((other for other in others if _is_same(need, self._behind(other))), None)

    def complete(self, needs: Fingerprints) -> Fingerprints:
        """Return the needs with our model behind each name that had none."""
        return {name: need or self._behind(name) for name, need in needs.items()}

    def _behind(self, name: str) -> str | None:
        try:
            served = self.models.resolve(name, self.task)
        except RequestError:
            return None
        adapter = f"+{quote(served.adapter)}" if served.adapter else ""
        return " ".join(digest + adapter for digest in served.model.fingerprint.split())


def needs_of(names: Iterable[str], offered: Fingerprints) -> Fingerprints:
    """Return what the names stood for on the server that accepted the batch."""
    patterns = [*filter(is_pattern, offered)]
    # Store formats 3 and 4 recorded no default, and format 2 no models at all.
    known = {"": next(iter(offered.values())) if len(offered) == 1 else None, **offered}

    def behind(name: str) -> str | None:
        if name in known:
            return known[name]
        return next((known[pattern] for pattern in patterns if _matches(name, pattern)), None)

    return {name: behind(name) for name in sorted(names)}


def _is_same(fingerprint: str, other: str | None) -> bool:
    """Compare two fingerprints. Each lists digests, of which any one identifies the model."""
    return not set(fingerprint.split()).isdisjoint((other or "").split())


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))  # Brackets are not special.
