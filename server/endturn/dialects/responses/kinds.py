"""Objects whose `type` decides their shape."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from endturn.dialects.unknown_fields import DialectModel


class OtherKind(DialectModel):
    """It is refused or left out whole, which says more than naming one of its keys."""

    type: str

    @property
    def allows_unknown_keys(self) -> bool:
        return True


def by_kind(
    shapes: Mapping[str, type[DialectModel]], default: Callable[[dict[str, Any]], str]
) -> Any:
    """The type of one of these, or of an `OtherKind`. `default` is for one without a `type`."""

    def tag_of(value: Any) -> str:
        if not isinstance(value, dict):
            return type(value).__name__ if isinstance(value, DialectModel) else OtherKind.__name__
        kind = value.get("type") or default(value)
        return shapes.get(kind if isinstance(kind, str) else "", OtherKind).__name__

    classes: list[type[DialectModel]] = [*dict.fromkeys(shapes.values()), OtherKind]
    choices = [Annotated[shape, Tag(shape.__name__)] for shape in classes]
    return Annotated[functools.reduce(operator.or_, choices), Discriminator(tag_of)]
