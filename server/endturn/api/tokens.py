"""`POST /tokenize` and `/detokenize` as vLLM has them, and Anthropic's token count."""

import asyncio
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from endturn.api.chat.body import Conversation
from endturn.api.chat.messages import ChatMessage
from endturn.api.completions import TokenIds
from endturn.api.dialect import Body
from endturn.api.messages.body import MessagesBody
from endturn.api.service import Service
from endturn.api.visit import Visit
from endturn.errors import RequestError
from endturn.params import Items


class TokenizeBody(Body, Conversation):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "mm_processor_kwargs": "images are counted with the server's own settings.",
        "response_format": "it does not change the prompt.",
    }

    prompt: str | None = None
    messages: Items[ChatMessage] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds


async def tokenize(body: TokenizeBody, service: Service, visit: Visit) -> dict[str, Any]:
    backend, objections = service.backend, visit.objections
    if (body.prompt is None) == (not body.messages):
        raise RequestError("prompt", "send either a prompt or messages.")
    if body.prompt is None:
        chat = await asyncio.to_thread(body.to_chat, objections)
        ids = await backend.tokenize(chat, body.add_special_tokens, objections)
    else:
        for name in sorted(body.model_fields_set & Conversation.model_fields.keys()):
            if getattr(body, name):
                objections.unsupported(name, "it applies to messages, not to a prompt.")
        ids = await backend.tokenize(body.prompt, body.add_special_tokens, objections)
    names = None
    if body.return_token_strs and backend.checkpoint:
        names = await asyncio.to_thread(backend.checkpoint.tokenizer.convert_ids_to_tokens, ids)
    length = backend.context_length
    return {"count": len(ids), "max_model_len": length, "tokens": ids, "token_strs": names}


async def detokenize(body: DetokenizeBody, service: Service, visit: Visit) -> dict[str, Any]:
    return {"prompt": await service.backend.detokenize(body.tokens)}


async def count_tokens(body: MessagesBody, service: Service, visit: Visit) -> dict[str, Any]:
    chat = await asyncio.to_thread(body.to_chat, visit.objections)
    ids = await service.backend.tokenize(chat, body.add_special_tokens, visit.objections)
    return {"input_tokens": len(ids)}
