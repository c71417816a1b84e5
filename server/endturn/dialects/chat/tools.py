"""The forms of `tool_choice`."""
# MERGED: A request's list of tools, of which only functions can be used.

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from endturn.core.conversation import Tool
from endturn.core.errors import RequestError, did_you_mean, shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField
from endturn.dialects.validation import required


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
            objections.reject_unless_warn(f"tools[{i}].type", reason)


Mode = Literal["auto", "none", "required"]


class FunctionName(DialectModel):
    name: str


class ToolName(DialectModel):
    type: Literal["function"] = "function"
    function: FunctionName

    @property
    def allows_unknown_keys(self) -> bool:
        return True  # It may be the tool's whole definition.


class AllowedTools(DialectModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolName]


class ToolChoice(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "custom": UnsupportedField("custom tools are served on /v1/responses.")
    }

    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


def select(tools: list[Tool], choice: Mode | ToolChoice) -> dict[str, Any]:
    """The fields of a `Chat` that say what the model is shown, and what it must do."""
    if isinstance(choice, str):
        return {"tools": tools, "tool_choice": choice}
    if choice.type == "function":
        name = required(choice.function, "tool_choice.function").name
        return {"tools": tools, "tool_choice": "required", "named_tool": name}
    allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
    names, offered = {each.function.name for each in allowed.tools}, {t.name for t in tools}
    for name in names - offered:
        reason = f"no tool is named '{shorten(name)}'.{did_you_mean(name, offered)}"
        raise RequestError("tool_choice.allowed_tools", reason)
    return {"tools": [t for t in tools if t.name in names], "tool_choice": allowed.mode}
