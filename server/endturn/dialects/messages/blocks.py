"""Anthropic's content blocks, as chat messages."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from endturn.conversation import Content, ImagePart, Message, Part, PastCall, join_parts
from endturn.dialects.chat.messages import known_role
from endturn.dialects.fields.model import DialectModel
from endturn.dialects.validation import required
from endturn.errors import shorten
from endturn.objections import Objections
from endturn.params import Items


class ImageSource(DialectModel):
    type: str = "base64"
    media_type: str = "image/png"
    data: str = ""
    url: str | None = None


class Block(DialectModel):
    HINTS = frozenset({"cache_control", "status"})

    type: str = Field("text", examples=["text", "image", "tool_use", "tool_result", "thinking"])
    text: str | None = None
    source: ImageSource | str | None = None
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "str | Items[Block]" = ""
    is_error: bool = False

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in ("text", "image", "tool_result")

    def to_part(self, path: str, objections: Objections) -> Part | None:
        if self.type == "text":
            return required(self.text, f"{path}.text")
        if self.type == "image":
            source = required(self.source, f"{path}.source")
            if not isinstance(source, str):
                source = source.url or f"data:{source.media_type};base64,{source.data}"
            return ImagePart(source, path)
        objections.unsupported(path, f"a block of type '{shorten(self.type)}' cannot be read here.")
        return None


class Turn(DialectModel):
    role: str = Field(json_schema_extra={"enum": ["user", "assistant", "system"]})
    content: str | Items[Block]

    @property
    def allows_unknown_keys(self) -> bool:
        return self.role == "assistant"

    def to_messages(self, path: str, objections: Objections) -> Iterator[Message]:
        """Tool results are blocks of a user's turn here, and messages of their own in a chat."""
        role = known_role(self.role, path, objections)
        blocks = [Block(text=self.content)] if isinstance(self.content, str) else self.content
        parts, calls, thought, results = [], [], "", 0
        for i, block in enumerate(blocks):
            at = f"{path}.content[{i}]"
            if (role, block.type) == ("assistant", "tool_use"):
                calls.append(PastCall(block.id, required(block.name, f"{at}.name"), block.input))
            elif role == "assistant" and block.type in ("thinking", "redacted_thinking"):
                thought += block.thinking
            elif (role, block.type) == ("user", "tool_result"):
                results += 1
                yield _result(block, at, objections)
            elif (part := block.to_part(at, objections)) is not None:
                parts.append(part)
        if parts or not results:
            yield Message(role, join_parts(parts), path, reasoning=thought, tool_calls=tuple(calls))


def content_of(content: str | list[Block], path: str, objections: Objections) -> Content:
    if isinstance(content, str):
        return content
    return join_parts(block.to_part(f"{path}[{i}]", objections) for i, block in enumerate(content))


def _result(block: Block, path: str, objections: Objections) -> Message:
    content = content_of(block.content, f"{path}.content", objections)
    if block.is_error:  # Templates have no such flag, so the model is told in words.
        content = f"Error: {content}" if isinstance(content, str) else ["Error:", *content]
    return Message("tool", content, path, tool_call_id=block.tool_use_id)
