"""`POST /v1/embeddings`."""

import base64
import struct
from typing import Any

from endturn.backends.models import Served
from endturn.chunk import Usage
from endturn.dialects.completions import as_batch
from endturn.dialects.embeddings import EmbeddingBody
from endturn.http.context import RequestContext
from endturn.http.routes.body import check_sequences
from endturn.http.state import ServerState


async def embed(
    body: EmbeddingBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    body.object_to_rest(context.objections)
    inputs = as_batch(body.input)
    check_sequences("input", len(inputs), state.settings.limits)
    # The request holds one place already.
    with state.sequences.borrow(len(inputs) - 1), state.metrics.running.track_inprogress():
        vectors, tokens = await served.backend.embed(inputs, body.truncate_prompt_tokens)
    context.usage = Usage(prompt_tokens=tokens)
    if body.dimensions not in (None, len(vectors[0])):
        context.objections.unsupported(
            "dimensions", f"this model's vectors have {len(vectors[0])}."
        )
    write = _to_base64 if body.encoding_format == "base64" else list
    return {
        "object": "list",
        "model": served.name,
        "data": [
            {"object": "embedding", "index": i, "embedding": write(vector)}
            for i, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _to_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
