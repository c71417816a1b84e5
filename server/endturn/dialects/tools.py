"""A request's list of tools, of which only functions can be used."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from endturn.dialects.fields.model import DialectModel
from endturn.errors import shorten
from endturn.objections import Objections


class TypedTool(DialectModel):
    type: str = "function"

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type != "function"  # It is refused whole.


ToolT = TypeVar("ToolT", bound=TypedTool)


def functions_among(tools: Sequence[ToolT], objections: Objections) -> Iterator[tuple[str, ToolT]]:
    """Each function tool, with its path in the request."""
    for i, tool in enumerate(tools):
        if tool.type == "function":
            yield f"tools[{i}]", tool
        else:
            reason = f"only function tools can be used, not '{shorten(tool.type)}'."
            objections.unsupported(f"tools[{i}].type", reason)
