"""Anthropic's content blocks, and what a model reads of each."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import Field

from endturn.core.conversation import ImagePart, Part
from endturn.core.errors import shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.messages.tools import ToolChange
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required

# A block of any other type is our own earlier output, or is refused whole.
_CHECKED = frozenset(
    {
        *("text", "image", "document", "search_result"),
        *("tool_result", "tool_reference", "tool_addition", "tool_removal"),
    }
)


class Source(DialectModel):
    type: str = "base64"
    media_type: str = "image/png"
    data: str = ""
    url: str | None = None
    file_id: str | None = None
    content: "str | Items[Block]" = ""


class Block(DialectModel):
    HINTS = frozenset({"caller", "toolset_name", "encrypted_content"})
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "transformations": ignorable(
            "the model's own processor scales images.", {"oversized_image": "downsize"}
        )
    }

    type: str = Field("text", examples=["text", "image", "tool_use", "tool_result", "thinking"])
    cache_control: Any = None
    text: str | None = None
    source: Source | str | None = None
    title: str = ""
    context: str = ""
    citations: Any = None
    """On a text, the labels of a past answer. On a document, a request for such labels."""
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
        """A PDF, or another document that is not sent as text."""
        is_text = isinstance(self.source, Source) and self.source.type in ("text", "content")
        return self.type == "document" and not is_text

    def to_parts(self, path: str, objections: Objections) -> list[Part]:
        if self.type == "text":
            return [required(self.text, f"{path}.text")]
        if self.type not in ("image", "document", "search_result"):
            reason = f"a block of type '{shorten(self.type)}' cannot be read here."
            objections.reject_unless_warn(path, reason)
            return []
        source = required(self.source, f"{path}.source")
        if isinstance(source, Source) and source.type == "file":
            objections.reject_unless_warn(path, "endturn has no files. Send the content itself.")
            return []
        if self.type != "image":
            return self._quoted(source, path, objections)
        if isinstance(source, Source):
            source = source.url or f"data:{source.media_type};base64,{source.data}"
        return [ImagePart(source, path)]

    def _quoted(self, source: Source | str, path: str, objections: Objections) -> list[Part]:
        """Between tags, so that the model can tell it from the caller's own words."""
        about = {"Title": self.title, "Context": self.context}
        if self.type == "search_result" and isinstance(source, str):
            about["Source"] = source
            parts = parts_of(located(self.content, f"{path}.content"), objections)
        elif isinstance(source, Source) and source.type == "text":
            parts = [source.data]
        elif isinstance(source, Source) and source.type == "content":
            parts = parts_of(located(source.content, f"{path}.source.content"), objections)
        else:
            reason = "only plain text can be read. Send the text in a source of type 'text'."
            objections.reject_unless_warn(path, reason)
            return []
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            objections.reject_if_strict(f"{path}.citations", "answers carry no citations.")
        head = [f"{label}: {value}" for label, value in about.items() if value]
        return ["\n".join([f"<{self.type}>", *head]), *parts, f"</{self.type}>"]


def located(content: str | list[Block] | Block, path: str) -> list[tuple[str, Block]]:
    """Each block with its path. A string is short for one text block."""
    if isinstance(content, list):
        return [(f"{path}[{i}]", block) for i, block in enumerate(content)]
    return [(path, Block(text=content) if isinstance(content, str) else content)]


def parts_of(blocks: Iterable[tuple[str, Block]], objections: Objections) -> list[Part]:
    return [part for path, block in blocks for part in block.to_parts(path, objections)]
