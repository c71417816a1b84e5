"""`POST /tokenize` and `/detokenize` as vLLM has them, and the dialects' token counts."""

import asyncio
from typing import Any

from endturn.backends.base import Tokenizes
from endturn.backends.models import Served
from endturn.core.cache import scoped_salt
from endturn.core.conversation import Chat
from endturn.core.errors import RequestError
from endturn.dialects.chat.body import Conversation
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.tokens import DetokenizeBody, TokenizeBody
from endturn.http.context import RequestContext
from endturn.http.state import ServerState
from endturn.serving import token_counter


async def tokenize(
    body: TokenizeBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    backend, objections = served.backend, context.objections
    salt = scoped_salt(context.cache_scope)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("prompt", "send either a prompt or messages.")
    source: Chat | str | None = body.prompt
    if source is not None:
        for name in sorted(body.model_fields_set & Conversation.model_fields.keys()):
            if value := getattr(body, name):
                # A switch holds no text, so the count is right without it.
                report = (
                    objections.reject_if_strict if value is True else objections.reject_unless_warn
                )
                report(name, "it applies to messages, not to a prompt.")
    else:
        source = await asyncio.to_thread(body.to_chat, objections)
    ids = await _tokenizer(served).tokenize(source, body.add_special_tokens, objections, salt)
    names = None
    if body.return_token_strs and backend.checkpoint:
        names = await asyncio.to_thread(backend.checkpoint.tokenizer.convert_ids_to_tokens, ids)
    length = backend.context_length
    return {"count": len(ids), "max_model_len": length, "tokens": ids, "token_strs": names}


async def detokenize(
    body: DetokenizeBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    return {"prompt": await _tokenizer(served).detokenize(body.tokens)}


async def count_tokens(
    body: MessagesBody | ResponsesBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    objections, salt = context.objections, scoped_salt(context.cache_scope, body.cache_salt)
    chat, about_edits = await asyncio.to_thread(body.to_chat, objections), {}
    tokenizer = _tokenizer(served)
    if edits := body.context_edits:
        original, count = chat, token_counter(served.backend, salt)
        chat, reports = await edits.apply(chat, count, served.backend.context_length, objections)
        if isinstance(body, MessagesBody):
            ids = await tokenizer.tokenize(original, body.add_special_tokens, objections, salt)
            about_edits = {"context_management": {"original_input_tokens": len(ids)}}
            if not reports:
                return {"input_tokens": len(ids), **about_edits}
    ids = await tokenizer.tokenize(chat, body.add_special_tokens, objections, salt)
    return {"input_tokens": len(ids), **about_edits}


async def count_input_tokens(
    body: ResponsesBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    return {"object": "response.input_tokens", **await count_tokens(body, served, state, context)}


def _tokenizer(served: Served) -> Tokenizes:
    if not isinstance(backend := served.backend, Tokenizes):
        reason = f"This model has no tokenizer here, on the {backend.engine.name} engine."
        raise RequestError(None, reason, code="unsupported_route")
    return backend
