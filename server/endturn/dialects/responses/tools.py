"""The tools of a Responses request, and the choice among them."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from endturn.core.params import Items
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable


class OtherKind(DialectModel):
    """A tool or an item of an unknown `type`. It is refused or left out whole, not key by key."""

    type: str

    @property
    def allows_unknown_keys(self) -> bool:
        return True


def by_kind(
    shapes: Mapping[str, type[DialectModel]], default: Callable[[dict[str, Any]], str]
) -> Any:
    """Return the union of the shapes and `OtherKind`, in which an object's `type` picks its shape.

    `default` gives the kind of an object that has no `type`.
    """

    def tag_of(value: Any) -> str:
        if not isinstance(value, dict):
            return type(value).__name__ if isinstance(value, DialectModel) else OtherKind.__name__
        kind = value.get("type") or default(value)
        return shapes.get(kind if isinstance(kind, str) else "", OtherKind).__name__

    classes: list[type[DialectModel]] = [*dict.fromkeys(shapes.values()), OtherKind]
    choices = [Annotated[shape, Tag(shape.__name__)] for shape in classes]
    return Annotated[functools.reduce(operator.or_, choices), Discriminator(tag_of)]


class NamedTool(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "allowed_callers": ignorable("only the model calls tools here.", ["direct"]),
        "async": ignorable("a call ends the model's turn."),
        "output_schema": ignorable("the model is not shown it. Put it in the description."),
    }

    name: str = Field(min_length=1)
    description: str = ""
    defer_loading: bool = False


class FunctionTool(NamedTool):
    type: Literal["function"] = "function"
    parameters: dict[str, Any] | None = None
    strict: bool = False


class InputFormat(DialectModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(NamedTool):
    type: Literal["custom"]
    format: InputFormat | None = None


class ToolSearch(DialectModel):
    type: Literal["tool_search"]
    execution: Literal["client", "server"] = "server"
    description: str = ""
    parameters: dict[str, Any] | None = None


MEMBERS: Mapping[str, type[DialectModel]] = {"function": FunctionTool, "custom": CustomTool}
if TYPE_CHECKING:
    Member = FunctionTool | CustomTool | OtherKind
else:
    Member = by_kind(MEMBERS, lambda _: "function")


class Namespace(DialectModel):
    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: Items[Member]


TOOLS = {**MEMBERS, "namespace": Namespace, "tool_search": ToolSearch}
if TYPE_CHECKING:
    AnyTool = Member | Namespace | ToolSearch
else:
    AnyTool = by_kind(TOOLS, lambda _: "function")


class ToolReference(DialectModel):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return True  # It may be the tool's whole definition.


class ResponsesToolChoice(ToolReference):
    mode: Literal["auto", "required"] | None = None
    tools: Items[ToolReference] | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in (*TOOLS, "allowed_tools")
