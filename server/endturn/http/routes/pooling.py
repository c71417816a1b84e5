"""The routes for embeddings, reranking and scores."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

from starlette.responses import Response

from endturn.backends.base import PoolingOptions
from endturn.backends.models import Served
from endturn.core.cache import scoped_salt
from endturn.core.chunk import Usage
from endturn.core.objections import unsupported_error
from endturn.dialects.pooling import EmbeddingBody, PoolingBody, ScoringBody
from endturn.generation.run.pacing import at_most
from endturn.http.admission import admitted
from endturn.http.content_log import log_prompts
from endturn.http.context import RequestContext
from endturn.http.errors import over_limit
from endturn.http.state import ServerState

# One request takes at most this fraction of the free places, so that others still find some.
_SHARE_OF_FREE_PLACES = 1 / 8


async def embed(
    body: EmbeddingBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any] | Response:
    is_binary = body.encoding_format in ("bytes", "bytes_only")
    if is_binary and context.is_batched:
        raise unsupported_error("encoding_format", "a batch's results are JSON. Use 'base64'.")
    inputs = await asyncio.to_thread(body.to_inputs, context.objections)
    log_prompts(state.settings, context, inputs)
    options = _options(body, context, body.input_type)
    with taking_places("input", len(inputs), served, state, context):
        vectors, tokens = await served.embedder.embed(
            inputs, body.truncate_prompt_tokens, body.dimensions, context.objections, options
        )
    context.usage = Usage(prompt_tokens=tokens)
    result = _request_id(body, context), served.name, vectors, tokens
    if not is_binary:
        return await asyncio.to_thread(body.reply, *result)
    content, headers = await asyncio.to_thread(body.binary_reply, *result)
    return Response(content, headers=headers, media_type="application/octet-stream")


async def score(
    body: ScoringBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    pairs = body.to_pairs(context.objections)
    log_prompts(state.settings, context, chain(pairs.queries, pairs.documents))
    options = _options(body, context)
    with taking_places("documents", len(pairs.documents), served, state, context):
        scores, tokens = await served.scorer.score(pairs, context.objections, options)
    context.usage = Usage(prompt_tokens=tokens)
    return body.reply(_request_id(body, context), served.name, scores, tokens)


def _request_id(body: PoolingBody, context: RequestContext) -> str:
    """Return the id for the reply. As in vLLM, a header's wins over the body's."""
    return context.id if b"x-request-id" in context.headers else body.request_id or context.id


def _options(
    body: PoolingBody, context: RequestContext, input_type: str | None = None
) -> PoolingOptions:
    return PoolingOptions(
        prompt_name=body.prompt_name,
        input_type=input_type,
        add_special_tokens=body.add_special_tokens,
        use_activation=body.use_activation,
        cache_salt=scoped_salt(context.cache_scope, body.cache_salt),
        truncation_side=body.truncation_side,
        pads=body.padding == "max_length",
        priority=body.priority,
    )


@contextmanager
def taking_places(
    param: str, count: int, served: Served, state: ServerState, context: RequestContext
) -> Iterator[None]:
    """Take places for the request, and give the engine only that many inputs at a time."""
    if count > (limit := state.settings.limits.max_inputs_per_request):
        raise over_limit(param, f"there are {count}", "--max-inputs-per-request", limit)
    # The request holds one place already.
    extra = min(count - 1, int(state.sequences.spare(context) * _SHARE_OF_FREE_PLACES))
    account = context.account
    if account and (free := account.free_sequences(is_batched=context.is_batched)) is not None:
        # A live request leaves half of what its key has free to the key's other requests.
        extra = min(extra, max((free if context.is_batched else free // 2) - 1, 0))
    with (
        admitted(context, 1 + extra),
        state.sequences.borrow(context, extra),
        # A batch sets the pace of its own lines.
        nullcontext() if context.is_batched else at_most(1 + extra),
        state.metrics.series[served.model].running.track_inprogress(),
    ):
        yield
