"""The routes for embeddings, reranking and scores."""

import base64
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from endturn.backends.models import Served
from endturn.chunk import Usage
from endturn.dialects.completions import as_batch
from endturn.dialects.tasks.embeddings import EmbeddingBody
from endturn.dialects.tasks.scoring import ScoringBody
from endturn.http.context import RequestContext
from endturn.http.routes.reading.body import check_sequences
from endturn.http.state import ServerState


async def embed(
    body: EmbeddingBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    body.object_to_rest(context.objections)
    inputs = as_batch(body.input)
    with _running("input", len(inputs), served, state, context):
        vectors, tokens = await served.backend.embed(
            inputs, body.truncate_prompt_tokens, body.dimensions, context.objections
        )
    context.usage = Usage(prompt_tokens=tokens)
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


async def score(
    body: ScoringBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    pairs = body.to_pairs(context.objections)
    with _running("documents", len(pairs.documents), served, state, context):
        scores, tokens = await served.backend.score(pairs, context.objections)
    context.usage = Usage(prompt_tokens=tokens)
    return body.reply(served.name, scores, tokens)


@contextmanager
def _running(
    param: str, count: int, served: Served, state: ServerState, context: RequestContext
) -> Iterator[None]:
    check_sequences(param, count, state.settings.limits)
    # The request holds one place already.
    with (
        state.sequences.borrow(context, count - 1),
        state.metrics.of(served.model).running.track_inprogress(),
    ):
        yield


def _to_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
