"""Show every kind of tool to the model as a plain function, the only kind that templates know."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from endturn.core.conversation import Tool
from endturn.core.errors import RequestError, did_you_mean, misspelt, shorten
from endturn.core.objections import Objections
from endturn.dialects.responses.tools import (
    TOOLS,
    AnyTool,
    CustomTool,
    FunctionTool,
    Namespace,
    ResponsesToolChoice,
    ToolReference,
    ToolSearch,
)
from endturn.dialects.validation import required

Kind = Literal["function", "custom", "tool_search"]
Mode = Literal["auto", "none", "required"]

INPUT = "input"
"""The one argument of the function that stands for a custom tool."""
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class Address(NamedTuple):
    """A tool's kind and name, as the caller knows them."""

    kind: Kind
    name: str
    namespace: str = ""


class Selection(NamedTuple):
    """The tools that a reply may call, whether it must call one, and which one."""

    allowed: list[Address]
    mode: Mode
    named: str | None = None


SEARCH = Address("tool_search", "tool_search")


class Toolbox:
    """The tools that a request has offered so far, each under a unique function name."""

    def __init__(self, objections: Objections) -> None:
        self._objections = objections
        self._names: dict[Address, str] = {}
        self.addresses: dict[str, Address] = {}
        """Each tool's address, by the name that the model knows."""
        self._tools: dict[Address, Tool] = {}
        self._deferred: set[Address] = set()
        self._found: set[Address] = set()
        """The tools that only a search has loaded."""
        self._namespaces: dict[str, str] = {}

    def name_of(self, address: Address) -> str:
        """Return the name that the model knows the tool by."""
        if address not in self._names:
            name = f"{address.namespace}__{address.name}" if address.namespace else address.name
            if name in self.addresses:
                name += f"_{len(self._names)}"
            self._names[address], self.addresses[name] = name, address
        return self._names[address]

    def add(self, tools: Sequence[AnyTool], path: str, *, found: bool = False) -> list[Tool]:
        """Add tools, replacing earlier definitions, and return them as functions.

        Tools that a search has `found` are loaded at once, even if they are marked as deferred.
        """
        added: dict[Address, str] = {}
        for address, given, place in self._flatten(tools, path, ""):
            if address in added:
                raise RequestError(path, f"two tools are named '{shorten(address.name)}'.")
            added[address] = self.name_of(address)
            if not found:
                self._found.discard(address)
            elif address in self._deferred or address not in self._tools:
                self._found.add(address)
            self._tools[address] = _as_function(given, added[address], place)
            if isinstance(given, CustomTool) and given.format and given.format.type == "grammar":
                reason = "the model is shown the grammar, but is not held to it."
                self._objections.reject_if_strict(f"{place}.format", reason)
            self._deferred.discard(address)
            if not (found or isinstance(given, ToolSearch)) and given.defer_loading:
                self._deferred.add(address)
        return self._shown(list(added))

    def fields(self, choice: Mode | ResponsesToolChoice) -> dict[str, Any]:
        """Return the `Chat` fields that say which tools the model sees, may call and must call."""
        allowed, mode, named = self._select(choice)
        loaded, may_call = self._loaded(), set(allowed)
        listed = [address for address in loaded if address not in self._found]
        return {
            "tools": self._shown(allowed),
            "barred_tools": [self._tools[each] for each in loaded if each not in may_call],
            "listed_tools": None if listed == allowed else self._shown(listed),
            "tool_choice": mode,
            "named_tool": named,
        }

    def _select(self, choice: Mode | ResponsesToolChoice) -> Selection:
        """Read the choice. A deferred tool that it names is loaded."""
        if isinstance(choice, str):
            return Selection(self._loaded(), choice)
        if choice.type == "allowed_tools":
            listed = required(choice.tools, "tool_choice.tools")
            allowed = {address for each in listed for address in self._matching(each)}
            self._deferred -= allowed
            return Selection([a for a in self._tools if a in allowed], choice.mode or "auto")
        if not (forced := self._matching(choice)):
            reason = f"it demands a call to '{shorten(choice.type)}', which cannot be made here."
            self._objections.reject_unless_warn("tool_choice", reason)
            return self._select("auto")
        self._deferred.difference_update(forced)
        if len(forced) > 1:
            return Selection(forced, "required")
        return Selection(self._loaded(), "required", self.name_of(forced[0]))

    def _flatten(
        self, tools: Sequence[AnyTool], path: str, namespace: str
    ) -> Iterator[tuple[Address, FunctionTool | CustomTool | ToolSearch, str]]:
        for i, tool in enumerate(tools):
            place = f"{path}[{i}]"
            if isinstance(tool, FunctionTool | CustomTool):
                yield Address(tool.type, tool.name, namespace), tool, place
            elif isinstance(tool, Namespace):
                self._namespaces[tool.name] = tool.description
                yield from self._flatten(tool.tools, f"{place}.tools", tool.name)
            elif isinstance(tool, ToolSearch) and tool.execution == "client":
                yield SEARCH, tool, place
            elif tool.type not in TOOLS and (meant := misspelt(tool.type, TOOLS)):
                reason = f"there is no such type of tool. Did you mean '{meant}'?"
                self._objections.reject_unless_warn(f"{place}.type", reason)
            else:
                reason = f"endturn runs no tools, and has no built-in '{shorten(tool.type)}'."
                self._objections.reject_if_strict(f"{place}.type", reason)

    def _loaded(self) -> list[Address]:
        """Return the tools that are not waiting for a search to load them."""
        if SEARCH not in self._tools:  # Nothing could load a tool later.
            for address, tool in self._tools.items():
                if address in self._deferred:
                    self._objections.ignore(f"{tool.path}.defer_loading")
            self._deferred.clear()
        return [address for address in self._tools if address not in self._deferred]

    def _shown(self, addresses: list[Address]) -> list[Tool]:
        """Return the tools as functions. A namespace is described once, with its first tool."""
        undescribed, tools = dict(self._namespaces), []
        for address in addresses:
            tool = self._tools[address]
            if about := undescribed.pop(address.namespace, ""):
                text = f"{tool.description}\n\nAbout all {address.namespace} tools: {about}"
                tool = tool._replace(description=text.lstrip())
            tools.append(tool)
        return tools

    def _matching(self, wanted: ToolReference) -> list[Address]:
        """Return the tools that a reference names. A built-in tool matches none."""
        if wanted.type == "tool_search" or wanted.type not in TOOLS:
            return [SEARCH] if wanted.type == "tool_search" and SEARCH in self._tools else []
        name = required(wanted.name, "tool_choice.name")
        if wanted.type == "namespace":
            found = [address for address in self._tools if address.namespace == name]
        else:
            alike = [a for a in self._tools if name in (a.name, self._names[a])]
            found = [a for a in alike if a.namespace == (wanted.namespace or "")]
            found = found if found or wanted.namespace else alike
        if not found:
            hint = did_you_mean(name, [address.name for address in self._tools])
            raise RequestError("tool_choice", f"no tool is named '{shorten(name)}'.{hint}")
        return found


def _as_function(given: FunctionTool | CustomTool | ToolSearch, name: str, path: str) -> Tool:
    if isinstance(given, FunctionTool):
        return Tool(name, given.description, given.parameters, given.strict, path)
    if isinstance(given, ToolSearch):
        description = given.description or "Search for more tools, which can then be called."
        return Tool(name, description, given.parameters or _QUERY, path=path)
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as text."}
    if (format := given.format) and format.type == "grammar":
        syntax = required(format.syntax, f"{path}.format.syntax")
        definition = required(format.definition, f"{path}.format.definition")
        text["description"] += f" It must match this {syntax} grammar:\n{definition}"
    schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    return Tool(name, given.description, schema | {"additionalProperties": False}, path=path)
