"""The settings of a response, which a request makes and an item of its input can change."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from endturn.core.objections import Objections
from endturn.core.request import JsonFormat
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required


class TextFormat(DialectModel):
    HINTS = frozenset({"name", "description"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def to_format(self, objections: Objections) -> JsonFormat | None:
        if self.type == "json_schema":
            return JsonFormat(required(self.definition, "text.format.schema"), self.strict)
        if self.definition:
            objections.reject_unless_warn("text.format.schema", "it needs the type 'json_schema'.")
        return JsonFormat({"type": "object"}) if self.type == "json_object" else None


class TextOptions(DialectModel):
    HINTS = frozenset({"verbosity"})

    format: TextFormat | None = None


class Reasoning(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "context": ignorable("the chat template decides which past thoughts are shown.", "auto"),
        "experimental": UnsupportedField("a thought cannot go on between requests."),
        "generate_summary": ignorable("a thought comes whole."),
        "mode": ignorable("a model here has one way to reason.", "standard"),
    }

    effort: str | None = None
    summary: str | None = None
