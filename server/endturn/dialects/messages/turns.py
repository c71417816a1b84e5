"""Converts Anthropic's system prompt and turns into chat messages."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from endturn.core.conversation import (
    ERROR_LABEL,
    CacheMark,
    Message,
    Part,
    PastCall,
    Role,
    Tool,
    join_parts,
    place_marks,
)
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.chat.messages import known_role
from endturn.dialects.messages.blocks import Block, with_paths
from endturn.dialects.messages.tools import HOSTED_SEARCH, ToolSet
from endturn.dialects.unknown_fields import DialectModel
from endturn.dialects.validation import required

# Claude Code starts its system prompt with this billing label, which Anthropic's API drops. It
# differs between conversations, so keeping it would stop them from sharing a cached prefix.
_BILLING = "x-anthropic-billing-header:"


class TurnConfig(DialectModel):
    effort: str | None = None


class MessagesTurn(DialectModel):
    role: str = Field(json_schema_extra={"enum": ["user", "assistant", "system"]})
    content: str | Items[Block] | None = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.role == "assistant"


class History:
    """Reads turns into `messages`. Turns can also load tools and set the reasoning effort."""

    def __init__(self, tools: ToolSet, objections: Objections) -> None:
        self.messages: list[Message] = []
        self.effort: str | None = None
        self._tools = tools
        self._objections = objections
        self._first_turn = 0

    def read(self, system: str | list[Block], turns: Sequence[MessagesTurn]) -> None:
        if system:
            self._add("system", with_paths(system, "system"), "system")
        self._first_turn = len(self.messages)
        last_user = next((i for i in reversed(range(len(turns))) if turns[i].role == "user"), 0)
        for i, turn in enumerate(turns):
            path, content = f"messages[{i}]", turn.content
            role = known_role(turn.role, path, self._objections)
            if turn.output_config:
                self.effort = turn.output_config.effort or self.effort
                content = content or []
            blocks = with_paths(required(content, f"{path}.content"), f"{path}.content")
            if turn.clear_at != "never" and role != "system":
                reason = "it needs the role 'system'."
                self._objections.reject_unless_warn(f"{path}.clear_at", reason)
            elif turn.clear_at != "never" and i < last_user:
                blocks = [(at, block) for at, block in blocks if block.type != "text"]
            self._add(role, blocks, path)

    def _add(self, role: Role, blocks: list[tuple[str, Block]], path: str) -> None:
        """Append one turn. Each of its tool results becomes a separate message, as in chat."""
        parts: list[Part] = []
        calls: list[PastCall] = []
        signed: list[dict[str, Any]] = []
        marks: list[CacheMark] = []
        reasoning, may_be_empty = "", role != "system"
        for at, block in blocks:
            match role, block.type:
                case "system", "text" if block.text and block.text.startswith(_BILLING):
                    parts += filter(None, [block.text.partition("\n")[2]])
                case "user", "tool_result":
                    self.messages.append(self._tool_result(block, at))
                    may_be_empty = False
                    continue
                case "assistant", "tool_use":
                    name = required(block.name, f"{at}.name")
                    calls.append(PastCall(block.id, name, block.input or {}))
                    self._tools.show(name)
                case "assistant", "thinking":
                    reasoning += block.thinking
                    if block.signature:
                        fields = {"thinking": block.thinking, "signature": block.signature}
                        signed.append({"type": block.type, **fields})
                case "assistant", "redacted_thinking":
                    signed.append({"type": block.type, "data": block.data})
                case _, "compaction" if block.content:
                    self._compact(block, at)
                    parts, calls, signed, marks = [], [], [], []
                    reasoning, may_be_empty = "", False
                case _ if block.type == "text" or not self._apply_control(block, at):
                    parts += block.to_parts(at, self._objections)
            if block.cache_control:
                marks.append(CacheMark(None if calls else len(parts), block.cache_control))
        if parts or calls or reasoning or may_be_empty:
            self.messages.append(
                Message(
                    role,
                    join_parts(parts),
                    path,
                    reasoning=reasoning,
                    tool_calls=tuple(calls),
                    signed_thoughts=tuple(signed),
                    cache_marks=place_marks(parts, marks),
                )
            )

    def _apply_control(self, block: Block, path: str) -> bool:
        """Apply a block that is meant for the server. Return False for any other block."""
        match block.type:
            case "tool_addition" | "tool_removal":
                self._tools.change(block.type, required(block.tool, f"{path}.tool"), f"{path}.tool")
            case "server_tool_use" if (block.name or "").startswith(HOSTED_SEARCH):
                pass  # The search's result block lists the tools that it found.
            case "tool_search_tool_result" if isinstance(block.content, Block):
                for reference in block.content.tool_references or ():
                    self._tools.show(reference.tool_name or "")
            case "mcp_tool_listing":
                self._objections.reject_if_strict(path, "endturn calls no MCP server.")
            case "fallback" | "compaction":
                pass  # Anthropic shows its models neither a fallback nor a failed compaction.
            case _:
                return False
        return True

    def _tool_result(self, block: Block, path: str) -> Message:
        parts: list[Part] = []
        found: tuple[Tool, ...] = ()
        control = block.cache_control
        if isinstance(block.content, str):
            parts.append(block.content)
        else:
            for at, inner in with_paths(block.content, f"{path}.content"):
                control = control or inner.cache_control
                if inner.is_unreadable:  # A refusal would repeat on every later turn.
                    self._objections.reject_if_strict(at, "only plain text can be read.")
                    parts.append("[A document was left out: only plain text can be read.]")
                elif inner.type != "tool_reference":
                    parts += inner.to_parts(at, self._objections)
                elif tool := self._tools.find(inner.tool_name, f"{at}.tool_name"):
                    parts.append(f"The tool {tool.name} can now be called.")
                    found += (tool,)
        if block.status == "running":  # The model will take this for the final result.
            self._objections.ignore(f"{path}.status")
        content = join_parts(parts)
        # Templates have no error flag, so the model is told in words.
        if failed := block.is_error or block.status == "failed":
            content = ERROR_LABEL + content if isinstance(content, str) else [ERROR_LABEL, *content]
        return Message(
            "tool",
            content,
            path,
            tool_call_id=block.tool_use_id,
            is_error=failed,
            cache_marks=(CacheMark(None, control),) if control else (),
            found_tools=found,
        )

    def _compact(self, block: Block, path: str) -> None:
        """Replace all earlier turns with the block's summary."""
        del self.messages[self._first_turn :]
        self._tools.list_found()
        summary = [text for _, inner in with_paths(block.content, path) if (text := inner.text)]
        self.messages.append(Message("user", "\n".join(summary), path))
        for at, change in with_paths(block.tool_changes or [], f"{path}.tool_changes"):
            self._apply_control(change, at)
