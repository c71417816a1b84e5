"""`POST /v1/embeddings`."""

import base64
import struct
from typing import Annotated, Any, Literal

from pydantic import Field

from endturn.api.completions import Prompts, as_batch
from endturn.api.dialect import Body
from endturn.api.intake import check_sequences
from endturn.api.service import Service
from endturn.api.visit import Visit
from endturn.chunk import Usage


class EmbeddingBody(Body):
    HINTS = frozenset({"user"})

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None


async def embed(body: EmbeddingBody, service: Service, visit: Visit) -> dict[str, Any]:
    inputs = as_batch(body.input)
    check_sequences("input", len(inputs), service.settings.limits)
    # The request holds one place already.
    with service.sequences.borrow(len(inputs) - 1), service.metrics.running.track_inprogress():
        vectors, tokens = await service.backend.embed(inputs, body.truncate_prompt_tokens)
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
