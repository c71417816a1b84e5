"""The one way from a body to a running reply, for HTTP and Python alike."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from endturn.backends.base import Backend
from endturn.backends.explanation import Explanation
from endturn.backends.models import Models, Served
from endturn.core.concurrency import yield_to_loop
from endturn.core.conversation import Chat
from endturn.core.objections import Objections
from endturn.core.reply import Reply
from endturn.core.request import Edited, Request, Routing, TokenCounter
from endturn.dialects.base import GenerationBody


class Caller:
    """What a way of calling adds to a request. Python adds nothing."""

    def __init__(self, objections: Objections, *, heavy: bool = False) -> None:
        self.objections = objections
        self.heavy = heavy
        """The body is large enough to be worked on off the event loop."""

    def bind(self, served: Served) -> None:
        """Learn which model the request is for."""

    def amend(self, request: Request, body: GenerationBody, backend: Backend) -> Request:
        """This may run in a thread."""
        request_id = body.request_id and body.ID_PREFIX + body.request_id
        return replace(request, routing=Routing(request_id, body.session_id))

    def admit(self, request: Request) -> None:
        """Take a place for the request, or refuse it."""


class Started(NamedTuple):
    model: str
    request: Request
    reply: Reply


async def start_reply(models: Models, body: GenerationBody, caller: Caller) -> Started:
    """Raises every refusal now, before the first byte of an answer."""
    served = models.resolve(body.model, body.TASK)
    caller.bind(served)
    request, edited = await _admit(served, body, caller)
    await yield_to_loop()
    reply = await served.backend.start(request, caller.objections, heavy=caller.heavy)
    reply.applied_edits = edited.reports if edited else None
    return Started(served.name, request, reply)


async def reply_to(models: Models, body: GenerationBody, objections: Objections) -> Reply:
    """Start the reply to a request from Python."""
    return (await start_reply(models, body, Caller(objections))).reply


async def explain_request(served: Served, body: GenerationBody, caller: Caller) -> Explanation:
    """What `start_reply` would do."""
    request, _ = await _admit(served, body, caller)
    return await served.backend.explain(request, caller.objections)


def token_counter(backend: Backend, salt: str) -> TokenCounter | None:
    """Return what measures a chat's prompt, or None where only an upstream renders it."""

    async def count(chat: Chat) -> int:  # The request itself will raise any objections.
        return len(await backend.tokenize(chat, None, Objections("warn"), salt))

    return count if backend.context_length else None


async def _admit(
    served: Served, body: GenerationBody, caller: Caller
) -> tuple[Request, Edited | None]:
    backend = served.backend

    def translate() -> Request:
        return caller.amend(body.to_request(caller.objections), body, backend)

    request = await asyncio.to_thread(translate) if caller.heavy else translate()
    if served.adapter:
        request = replace(request, adapter=served.adapter)
    if body.session_id and backend.engine.name != "vllm":  # Only its scheduler knows sessions.
        caller.objections.ignore("session_id")
    if not body.include_reasoning and isinstance(request.prompts[0], Chat):
        request = replace(request, hides_reasoning=True)
    elif not body.include_reasoning:
        reason = "a completion's text is not split into reasoning and an answer."
        caller.objections.reject_if_strict("include_reasoning", reason)
    caller.admit(request)
    edited = None
    if (edits := body.context_edits) and isinstance(chat := request.prompts[0], Chat):
        count = token_counter(backend, request.cache_salt)
        edited = await edits.apply(chat, count, caller.objections)
        request = replace(request, prompts=[edited.chat])
    return request, edited
