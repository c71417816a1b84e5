"""Anthropic's content blocks, converted into the text and images that the model sees."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import Field

from endturn.core.conversation import MediaPart, Part
from endturn.core.errors import shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.messages.tools import ToolChange
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required

# The types whose unknown keys are reported. Any other is our own output, or is refused as a whole.
_CHECKED = frozenset(
    {
        *("text", "image", "document", "search_result"),
        *("tool_result", "tool_reference", "tool_addition", "tool_removal"),
    }
)


class BlockSource(DialectModel):
    type: str = "base64"
    media_type: str = "image/png"
    data: str = ""
    url: str | None = None
    file_id: str | None = None
    content: "str | Items[Block]" = ""


class Block(DialectModel):
    """A content block. Which fields apply depends on its `type`."""

    HINTS = frozenset({"caller", "toolset_name", "encrypted_content"})
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "transformations": ignorable(
            "the model's own processor scales images.", {"oversized_image": "downsize"}
        )
    }

    type: str = Field("text", examples=["text", "image", "tool_use", "tool_result", "thinking"])
    cache_control: Any = None
    text: str | None = None
    source: BlockSource | str | None = None
    title: str = ""
    context: str = ""
    citations: Any = None
    """On a text block, a past answer's citations. On a document, a request for citations."""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    id: str = ""
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str = ""
    content: "str | Items[Block] | Block" = ""
    is_error: bool = False
    status: str = ""
    tool_name: str | None = None
    tool_references: "Items[Block] | None" = None
    tool: ToolChange | None = None
    tool_changes: "Items[Block] | None" = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in _CHECKED

    @property
    def is_unreadable(self) -> bool:
        """Whether this is a PDF, or another document that is not sent as text."""
        is_text = isinstance(self.source, BlockSource) and self.source.type in ("text", "content")
        return self.type == "document" and not is_text

    def to_parts(self, path: str, objections: Objections) -> list[Part]:
        if self.type == "text":
            return [required(self.text, f"{path}.text")]
        if self.type not in ("image", "document", "search_result"):
            reason = f"a block of type '{shorten(self.type)}' is not supported here."
            objections.reject_unless_warn(path, reason)
            return []
        source = required(self.source, f"{path}.source")
        if isinstance(source, BlockSource) and source.type == "file":
            objections.reject_unless_warn(path, "file ids work only in batches. Send the content.")
            return []
        if self.type != "image":
            return self._quoted(source, path, objections)
        if isinstance(source, BlockSource):
            source = source.url or f"data:{source.media_type};base64,{source.data}"
        return [MediaPart(source, path)]

    def _quoted(self, source: BlockSource | str, path: str, objections: Objections) -> list[Part]:
        """Wrap a document or search result in tags, to set it apart from the caller's words."""
        labels = {"Title": self.title, "Context": self.context}
        if self.type == "search_result" and isinstance(source, str):
            labels["Source"] = source
            parts = parts_of(with_paths(self.content, f"{path}.content"), objections)
        elif isinstance(source, BlockSource) and source.type == "text":
            parts = [source.data]
        elif isinstance(source, BlockSource) and source.type == "content":
            parts = parts_of(with_paths(source.content, f"{path}.source.content"), objections)
        else:
            reason = "only plain text can be read. Send the text in a source of type 'text'."
            objections.reject_unless_warn(path, reason)
            return []
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            objections.reject_if_strict(f"{path}.citations", "citations are not generated.")
        head = [f"{label}: {value}" for label, value in labels.items() if value]
        return ["\n".join([f"<{self.type}>", *head]), *parts, f"</{self.type}>"]


def with_paths(content: str | list[Block] | Block, path: str) -> list[tuple[str, Block]]:
    """Pair each block with its path. A string stands for one text block."""
    if isinstance(content, list):
        return [(f"{path}[{i}]", block) for i, block in enumerate(content)]
    return [(path, Block(text=content) if isinstance(content, str) else content)]


def parts_of(blocks: Iterable[tuple[str, Block]], objections: Objections) -> list[Part]:
    return [part for path, block in blocks for part in block.to_parts(path, objections)]
