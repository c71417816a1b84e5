"""The forms of `tool_choice`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from endturn.conversation import Tool
from endturn.dialects.fields.lacking import Lacking
from endturn.dialects.fields.model import DialectModel
from endturn.dialects.validation import required
from endturn.errors import RequestError, did_you_mean, shorten
from endturn.params import Items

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
    UNSUPPORTED: ClassVar[Mapping[str, Lacking]] = {
        "custom": Lacking("custom tools are served on /v1/responses.")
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
