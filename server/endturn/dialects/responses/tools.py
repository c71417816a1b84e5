"""The tools of a Responses request, and the choice among them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from endturn.core.params import Items
from endturn.dialects.responses.kinds import OtherKind, by_kind
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable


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


class ToolChoice(ToolReference):
    mode: Literal["auto", "required"] | None = None
    tools: Items[ToolReference] | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in (*TOOLS, "allowed_tools")
