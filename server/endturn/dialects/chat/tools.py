"""A chat request's `tools` and `tool_choice`. Only function tools can be used."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from endturn.core.conversation import Tool
from endturn.core.errors import RequestError, did_you_mean, shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.chat.messages import CACHE_HINTS
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField
from endturn.dialects.validation import required

ToolMode = Literal["auto", "none", "required"]


class Function(DialectModel):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(DialectModel):
    HINTS = CACHE_HINTS

    type: str = "function"
    function: Function | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type != "function"  # A tool of another type is refused as a whole.

    def to_tool(self, path: str, objections: Objections) -> Tool | None:
        if self.type != "function":
            reason = f"only function tools can be used, not '{shorten(self.type)}'."
            objections.reject_unless_warn(f"{path}.type", reason)
            return None
        spec = required(self.function, f"{path}.function")
        return Tool(spec.name, spec.description, spec.parameters, spec.strict, path)


class FunctionName(DialectModel):
    name: str


class ToolName(DialectModel):
    type: Literal["function"] = "function"
    function: FunctionName

    @property
    def allows_unknown_keys(self) -> bool:
        return True  # Clients may send the tool's whole definition.


class AllowedTools(DialectModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolName]


class ChatToolChoice(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "custom": UnsupportedField("custom tools work only on /v1/responses.")
    }

    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


def tool_fields(tools: list[Tool], choice: ToolMode | ChatToolChoice) -> dict[str, Any]:
    """Return the `Chat` fields that say which tools the model sees, and which it must call."""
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
