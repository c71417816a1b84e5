"""The tools of a Messages request, and which of them the model is shown."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from endturn.core.conversation import Tool
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.unknown_fields import DialectModel
from endturn.dialects.validation import required

HOSTED_SEARCH = "tool_search_tool"
"""The prefix of the types and names of Anthropic's hosted tool searches."""


class MessagesTool(DialectModel):
    HINTS = frozenset({"eager_input_streaming"})

    type: str = "custom"
    name: str | None = Field(None, min_length=1)
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Items[str] | None = None
    cache_control: Any = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type != "custom"  # A tool of another type is skipped as a whole.

    def to_tool(self, path: str, objections: Objections) -> Tool | None:
        if self.type != "custom":
            reason = f"only your own tools can be used, not '{shorten(self.type)}'."
            objections.reject_if_strict(f"{path}.type", reason)
            return None
        name = required(self.name, f"{path}.name")
        schema = required(self.input_schema, f"{path}.input_schema")
        if self.allowed_callers and "direct" not in self.allowed_callers:
            objections.reject_if_strict(f"{path}.allowed_callers", "only 'direct' is supported.")
            return None
        description = self.description
        for example in self.input_examples or ():  # Templates have no field for examples.
            description += f"\nExample input: {to_json(example).decode()}"
        return Tool(name, description, schema, self.strict, path, cache_control=self.cache_control)


class ToolChange(DialectModel):
    """The tool that a `tool_addition` or a `tool_removal` is about."""

    type: str = "tool_reference"
    name: str | None = None
    definition: MessagesTool | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in ("tool_reference", "tool_definition")


class ToolSet:
    """Tracks which tools the model is shown, as the conversation loads and removes them.

    A tool that a search finds is defined in the search's result, so that the start of the prompt
    stays cached. One that is loaded in another way goes last in the list.
    """

    def __init__(self, offered: Sequence[MessagesTool], objections: Objections) -> None:
        self._objections = objections
        self._shown: dict[str, Tool] = {}
        self._hidden: dict[str, Tool] = {}
        self._found: set[str] = set()
        self.left_out: set[str | None] = set()
        # endturn does not run the hosted search, so nothing would ever load a deferred tool.
        shows_all = any(tool.type.startswith(HOSTED_SEARCH) for tool in offered)
        for i, given in enumerate(offered):
            if not (tool := given.to_tool(f"tools[{i}]", objections)):
                self.left_out.add(given.name)
            elif tool.name in self._shown or tool.name in self._hidden:
                raise RequestError("tools", f"two tools are named '{shorten(tool.name)}'.")
            elif given.defer_loading and not shows_all:
                self._hidden[tool.name] = tool
            else:
                self._shown[tool.name] = tool
        if shows_all and any(tool.defer_loading for tool in offered):
            objections.ignore("tools[].defer_loading")

    @property
    def shown(self) -> list[Tool]:
        return list(self._shown.values())

    @property
    def listed(self) -> list[Tool] | None:
        """The tools that no search's result defines, or None if that is all of them."""
        return [t for t in self.shown if t.name not in self._found] if self._found else None

    def find(self, name: str | None, param: str) -> Tool | None:
        """Load a tool that a search has found, and return it."""
        was_hidden = name in self._hidden
        if not (self.load(name, param) and name):
            return None
        if was_hidden:
            self._found.add(name)
        return self._shown[name]

    def list_found(self) -> None:
        """List the tools found so far, since the results that defined them are gone."""
        self._found.clear()

    def show(self, name: str) -> bool:
        """Show the tool if it is hidden. Return whether it exists."""
        if tool := self._hidden.pop(name, None):
            self._shown[name] = tool
            self._found.discard(name)
        return name in self._shown

    def load(self, name: str | None, param: str) -> bool:
        """Like `show`, but report a name that no tool has."""
        if self.show(name := required(name, param)):
            return True
        if name not in self.left_out:  # A skipped tool has been reported already.
            self._objections.reject_unless_warn(param, f"no tool is named '{shorten(name)}'.")
        return False

    def change(self, kind: str, change: ToolChange, path: str) -> None:
        """Apply a `tool_addition` or `tool_removal` block."""
        if change.allows_unknown_keys:
            self._objections.reject_if_strict(path, "endturn calls no MCP server.")
        elif kind == "tool_removal":
            if tool := self._shown.pop(required(change.name, f"{path}.name"), None):
                self._hidden[tool.name] = tool
        elif change.type == "tool_reference":
            self.load(change.name, f"{path}.name")
        else:
            at = f"{path}.definition"
            if tool := required(change.definition, at).to_tool(at, self._objections):
                self._hidden[tool.name] = tool
                self.show(tool.name)
