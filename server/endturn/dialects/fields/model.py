from collections.abc import Mapping
from typing import ClassVar

from endturn.dialects.fields.lacking import Lacking
from endturn.params import RequestModel


class DialectModel(RequestModel):
    """A piece of a request that knows more fields than it acts on."""

    HINTS: ClassVar[frozenset[str]] = frozenset()
    """Labels and hints, which ask for no change in the answer."""
    UNSUPPORTED: ClassVar[Mapping[str, Lacking]] = {}
    """Fields of the dialect that endturn lacks, each with its reason."""
    SPELLING: ClassVar[Mapping[str, str]] = {}
    """The dialect's names for the internal request's fields, to use in errors."""
    NO_PLACE_FOR: ClassVar[tuple[str, ...]] = ()
    """Parameters that this route refuses, and so are never suggested."""

    @property
    def allows_unknown_keys(self) -> bool:
        """Whether it is our own earlier output, to which SDKs add keys of their own."""
        return False
