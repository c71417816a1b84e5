"""The embeddings request, and what it shares with scoring."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from endturn.dialects.base import Body
from endturn.dialects.completions import Prompts
from endturn.dialects.fields.foreign import WITHOUT_A_CHAT
from endturn.dialects.fields.lacking import Lacking
from endturn.errors import RequestError
from endturn.objections import Objections
from endturn.params import Text


class PoolingBody(Body):
    HINTS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, Lacking]] = {
        **WITHOUT_A_CHAT,
        "messages": Lacking("the input is text."),
        "mm_processor_kwargs": Lacking("the input is text."),
    }

    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    use_activation: bool | None = None
    prompt_name: Text | None = None
    cache_salt: Text = ""
    priority: int = 0

    def object_to_rest(self, objections: Objections) -> None:
        """Of these, only what happens anyway can be asked for."""
        if self.truncation_side == "left":
            objections.unsupported("truncation_side", "an input keeps its start.")
        if self.priority:
            objections.dispensable("priority", "it applies to generation only.")


class EmbeddingBody(PoolingBody):
    TASK = "embed"

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    input_type: Text | None = None

    def object_to_rest(self, objections: Objections) -> None:
        super().object_to_rest(objections)
        if self.input_type and self.prompt_name not in (None, self.input_type):
            raise RequestError("input_type", "disagrees with 'prompt_name'. Send one of them.")
