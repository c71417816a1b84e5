"""The names that a server answers to, and what stands behind each."""

from collections.abc import Sequence
from typing import NamedTuple

from endturn.backends.base import Backend
from endturn.errors import NotFoundError, shorten


class Served(NamedTuple):
    name: str
    """The one that the reply carries."""
    backend: Backend
    adapter: str | None = None


class Models:
    def __init__(self, backend: Backend, names: Sequence[str]) -> None:
        self._default = Served(names[0], backend)
        self._by_name = {name: Served(name, backend) for name in names}
        self._by_name |= {name: Served(name, backend, name) for name in backend.adapters}

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def resolve(self, name: str | None) -> Served:
        if not name:
            return self._default
        if name not in self._by_name:
            served = ", ".join(f"'{known}'" for known in self._by_name)
            raise NotFoundError(
                "model",
                f"'{shorten(name)}' is not served here. Use {served}, or leave model out.",
                code="model_not_found",
            )
        return self._by_name[name]
