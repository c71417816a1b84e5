"""The steps from a request's body to a running reply, which HTTP and Python share.

A caller resolves the model with `Models.resolve`, and then calls `translate` and `start`. Every
refusal is raised by then, before the first byte of the reply. `reply_to` is the short form, and
`GenerationRoute` adds the server's limits between the steps.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from endturn.backends.base import Backend, Tokenizes
from endturn.backends.explanation import Explanation
from endturn.backends.models import Models, Served
from endturn.core.concurrency import yield_to_loop
from endturn.core.conversation import Chat
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.core.reply import Reply, beginning_with
from endturn.core.request import NO_ROUTING, EditReports, Request, Routing, TokenCounter
from endturn.dialects.base import GenerationBody, MakeWriter
from endturn.engines.base import TransfersCache

log = logging.getLogger(__name__)

TRANSFER_FIELDS = ("model", "kv_transfer_params")
"""The fields of a body that `release_transfer` reads."""
# Each choice holds a copy of an echo, and the context does not bound one whose prompt is truncated.
_MAX_ECHO_CHARS = 2**25


async def reply_to(models: Models, body: GenerationBody, objections: Objections) -> Reply:
    """Start the reply to a request from Python, which has no headers and no limits."""
    routing = NO_ROUTING
    try:
        served = models.resolve(body.model, body.TASK)
        request, _ = translate(served, body, routing, objections)
        routing = request.routing
        return await start(served, body, request, objections, heavy=False)
    except BaseException:
        await release_transfer(models, vars(body), routing)
        raise


def translate(
    served: Served, body: GenerationBody, routing: Routing, objections: Objections
) -> tuple[Request, MakeWriter]:
    """Turn a dialect's body into a `Request` for this model. This may run in a thread.

    `routing` is what the headers said. As in vLLM, their request id outranks the body's, and the
    body's session id outranks theirs.
    """
    request, make_writer = body.translate(objections)
    if body.request_id and not routing.request_id:
        routing = routing._replace(request_id=body.ID_PREFIX + body.request_id)
    if body.session_id:
        routing = routing._replace(session_id=body.session_id)
        if not served.backend.takes_routing:
            objections.ignore("session_id")
    if cache_key := body.cache_key:
        routing = routing._replace(cache_key=cache_key)
    hides = not body.include_reasoning
    if hides and not isinstance(request.prompts[0], Chat):
        reason = "a completion's text is not split into reasoning and an answer."
        objections.reject_if_strict("include_reasoning", reason)
        hides = False
    request = replace(request, routing=routing, adapter=served.adapter, hides_reasoning=hides)
    return request, make_writer


async def start(
    served: Served, body: GenerationBody, request: Request, objections: Objections, *, heavy: bool
) -> Reply:
    """Start generating. A `heavy` request is prepared off the event loop."""
    if len(request.prompts) > 1 and isinstance(request.prompts[0], Chat):
        return await _start_each(served, body, request, objections, heavy)
    request, reports = await _edit_context(served.backend, body, request, objections)
    request, echo = _take_echo(served.backend, request, objections)
    await yield_to_loop()
    reply = await served.generator.start(request, objections, heavy=heavy)
    if echo:
        reply.add_filter(partial(beginning_with, echo))
    reply.applied_edits = reports
    return reply


async def explain(
    served: Served, body: GenerationBody, request: Request, objections: Objections
) -> Explanation:
    """Return what `start` would do, without generating."""
    request, _ = await _edit_context(served.backend, body, request, objections)
    request, _ = _take_echo(served.backend, request, objections)
    return await served.generator.explain(request, objections)


async def release_transfer(models: Models, fields: Mapping[str, Any], routing: Routing) -> None:
    """Free the KV blocks that a prefill server holds for a request that was refused here.

    `fields` need not have been validated, since the request may have been refused as invalid.
    """
    name, transfer = map(fields.get, TRANSFER_FIELDS)
    if not transfer or not isinstance(name, str | None):
        return
    try:
        served = models.resolve(name, "generate")
        served.model.check_health()
        transfer = GenerationParams(kv_transfer_params=transfer).kv_transfer_params
    except (RequestError, ValidationError):  # There is no engine to tell, or nothing safe to send.
        return
    engine = served.backend.engine
    if "kv_transfer_params" in served.backend.supported and isinstance(engine, TransfersCache):
        try:
            await engine.release_transfer(transfer, routing)
        except Exception as error:  # The caller must still get the reason for the refusal.
            log.warning("A refused request's KV blocks could not be released: %r", error)


def token_counter(backend: Backend, salt: str) -> TokenCounter | None:
    """Return a function that counts a chat's prompt tokens, or None if there is no tokenizer."""
    if not isinstance(backend, Tokenizes):
        return None

    async def count(chat: Chat) -> int:  # The request itself will raise any objections.
        return len(await backend.tokenize(chat, None, Objections.silent(), salt))

    return count


async def _start_each(
    served: Served, body: GenerationBody, request: Request, objections: Objections, heavy: bool
) -> Reply:
    """Start each of several chats as a request of its own, and join their replies."""
    reply = Reply(0, request.params)
    chats = [chat for chat in request.prompts if isinstance(chat, Chat)]
    try:
        for i, chat in enumerate(chats):
            one = replace(request, prompts=[chat], batch_size=len(chats))
            try:
                reply.include(await start(served, body, one, objections, heavy=heavy))
            except RequestError as error:
                if error.param == "messages":
                    error.param = f"messages[{i}]"
                raise
    except BaseException:
        await reply.aclose()
        raise
    return reply


def _take_echo(backend: Backend, request: Request, objections: Objections) -> tuple[Request, str]:
    """Take `echo` out of a chat's request, and return the text that goes before the answer."""
    params, chat = request.params, request.prompts[0]
    if not (params.echo and isinstance(chat, Chat)):
        return request, ""
    changes: dict[str, Any] = {"echo": False, "exclude_input_from_output": True}
    # As in vLLM, an echo with logprobs also scores the prompt, where a reply can hold that.
    can_score = "prompt_logprobs" in backend.supported and not (request.stream or chat.media)
    if scores := can_score and params.logprobs and params.prompt_logprobs is None:
        changes["prompt_logprobs"] = params.top_logprobs
    last, text = chat.messages[-1], ""
    if params.detokenize and (last.role == "assistant" or not chat.add_generation_prompt):
        text = "\n".join(part for part in last.parts if isinstance(part, str))
        if params.n > 1 and len(text) * params.n * request.batch_size > _MAX_ECHO_CHARS:
            reason = f"the choices would repeat over {_MAX_ECHO_CHARS} characters. Lower n."
            raise RequestError("echo", reason, code="limit_exceeded")
    elif not scores:
        objections.reject_if_strict(
            "echo", "a chat echoes only the text that its answer continues."
        )
    return replace(request, params=params.model_copy(update=changes)), text


async def _edit_context(
    backend: Backend, body: GenerationBody, request: Request, objections: Objections
) -> tuple[Request, EditReports | None]:
    """Shorten the chat as the body asks. The reports are None if it asks for no edits."""
    if not ((edits := body.context_edits) and isinstance(chat := request.prompts[0], Chat)):
        return request, None
    count = token_counter(backend, request.cache_salt)
    chat, reports = await edits.apply(chat, count, backend.context_length, objections)
    return replace(request, prompts=[chat]), reports
