"""The embeddings request, and what it shares with scoring."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from endturn.dialects.base import Body
from endturn.dialects.completions import Prompts
from endturn.dialects.fields.lacking import Lacking
from endturn.objections import Objections


class PoolingBody(Body):
    HINTS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, Lacking]] = {
        "cache_salt": Lacking("it applies to generation only."),
        "messages": Lacking("the input is text."),
        "mm_processor_kwargs": Lacking("the input is text."),
    }

    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    priority: int = 0

    def object_to_rest(self, objections: Objections) -> None:
        """Of these, only what happens anyway can be asked for."""
        if self.truncation_side == "left":
            objections.unsupported("truncation_side", "an input keeps its start.")
        if self.priority:
            objections.dispensable("priority", "it applies to generation only.")
        if not self.add_special_tokens:  # Some clients send it unasked.
            objections.ignore("add_special_tokens")


class EmbeddingBody(PoolingBody):
    TASK = "embed"

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
