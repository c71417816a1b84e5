"""`POST /v1/embeddings`."""

import base64
import struct
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from endturn.api.completions import Prompts, as_batch
from endturn.api.dialect import Body
from endturn.api.intake import check_sequences
from endturn.api.service import Service
from endturn.api.visit import Visit
from endturn.chunk import Usage
from endturn.request import Objections


class EmbeddingBody(Body):
    HINTS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "cache_salt": "it applies to generation only.",
        "messages": "an embedding's input is text or token ids.",
        "mm_processor_kwargs": "an embedding's input is text or token ids.",
    }

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    priority: int = 0

    def object_to_rest(self, objections: Objections) -> None:
        """Of these, only what happens anyway can be asked for."""
        if self.truncation_side == "left":
            objections.unsupported("truncation_side", "an input keeps its start.")
        if self.priority:
            objections.unsupported("priority", "it applies to generation only.")
        if not self.add_special_tokens:  # Some clients send it unasked.
            objections.ignore("add_special_tokens")


async def embed(body: EmbeddingBody, service: Service, visit: Visit) -> dict[str, Any]:
    body.object_to_rest(visit.objections)
    inputs = as_batch(body.input)
    check_sequences("input", len(inputs), service.settings.limits)
    # The request holds one place already.
    with service.sequences.borrow(len(inputs) - 1), service.metrics.running.track_inprogress():
        vectors, tokens = await service.backend.embed(inputs, body.truncate_prompt_tokens)
    service.is_warm = True
    visit.usage = Usage(prompt_tokens=tokens)
    if body.dimensions not in (None, len(vectors[0])):
        visit.objections.unsupported("dimensions", f"this model's vectors have {len(vectors[0])}.")
    write = _to_base64 if body.encoding_format == "base64" else list
    return {
        "object": "list",
        "model": service.find_model(body.model),
        "data": [
            {"object": "embedding", "index": i, "embedding": write(vector)}
            for i, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _to_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
