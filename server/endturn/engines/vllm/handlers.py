"""Runs vLLM's own HTTP handlers on our engine client, for the routes that endturn borrows."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import AsyncExitStack, aclosing
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl

from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from endturn.core.cache import scoped_salt
from endturn.core.errors import NotFoundError, RequestError, first_line, shorten
from endturn.engines.handlers import DEV_MODE, Call, HandlerSettings, Message, Route, Send
from endturn.engines.vllm import private
from endturn.engines.vllm.adapters import Adapters
from endturn.engines.vllm.balancer import Balancer
from endturn.engines.vllm.pause import Pause
from endturn.engines.vllm.stream import translate_error

log = logging.getLogger(__name__)

_call: ContextVar[Call] = ContextVar("call")
# A handler gets this long to abort its sequences after it has been told that the client left.
_ABORT_SECONDS = 1
_KEEPS_CACHE = {("level", "0"), ("clear_cache", "false"), ("clear_cache", "0")}


class VllmHandlers:
    """The `Handlers` of one engine. vLLM's app is imported and built at the first call."""

    def __init__(
        self,
        llm: AsyncLLM,
        args: AsyncEngineArgs,
        settings: HandlerSettings,
        adapters: Adapters,
        pause: Pause,
        balancer: Balancer | None,
    ) -> None:
        self.name = settings.name
        self._llm, self._pause, self._balancer = llm, pause, balancer
        self._client = _Client(llm, adapters, pause)
        self._settings = vars(args) | {
            "served_model_name": [settings.name],
            "enable_log_requests": False,  # vLLM's handlers would log prompts.
            "chat_template": settings.chat_template,
            "chat_template_content_format": settings.content_format,
            "default_chat_template_kwargs": settings.template_defaults or None,
            "trust_request_mm_kwargs": settings.trusts_mm_kwargs,
            "enable_tokenizer_info_endpoint": settings.has_tokenizer_info,
        }
        switches = {
            DEV_MODE: envs.VLLM_SERVER_DEV_MODE,
            "--enable-tokenizer-info-endpoint": settings.has_tokenizer_info,
            "--profiler-config": llm.vllm_config.profiler_config.profiler,
            "--weight-transfer-config": args.weight_transfer_config,
            "--enable-elastic-ep": args.enable_elastic_ep,
            "--enable-fault-tolerance": args.enable_fault_tolerance,
        }
        self.switches: Collection[str] = {name for name, is_on in switches.items() if is_on}
        self._building: asyncio.Future[tuple[ModuleType, Any] | None] | None = None

    async def fields(self, route: Route, given: Collection[str]) -> frozenset[str] | None:
        module, app = await self._built()
        if not (found := module.find_route(app, route.method, route.path)):
            reason = f"This release of vLLM has no {route.path} for this model."
            raise NotFoundError(None, reason, code="route_not_found")
        fields: frozenset[str] | None = module.body_fields(found, given)
        if fields and self._llm.vllm_config.scheduler_config.policy != "priority":
            return fields - {"priority"}
        return fields

    async def run(self, call: Call, send: Send) -> None:
        if call.route.task:
            self._pause.check()
        await (self._control if call.route.is_for_operators else self._exchange)(call, send)

    async def _control(self, call: Call, send: Send) -> None:
        """Run an operator's call. Its reply is sent last, so the next request sees its effects."""
        route, reply = call.route, list[Message]()

        async def keep(message: Message) -> None:
            reply.append(message)

        async with self._pause.during(route, self._llm):
            await self._exchange(call, keep)
        keeps_cache = _KEEPS_CACHE.intersection(parse_qsl(call.query.decode("latin-1").lower()))
        if self._balancer and route.clears_cache and not keeps_cache:
            self._balancer.forget()
        for message in reply:
            await send(message)

    async def _built(self) -> tuple[ModuleType, Any]:
        self._building = self._building or asyncio.ensure_future(asyncio.to_thread(self._build))
        if built := await asyncio.shield(self._building):
            return built
        reason = "This route needs vLLM's own handlers, which did not start. The log says why."
        raise NotFoundError(None, reason, code="route_not_found")

    def _build(self) -> tuple[ModuleType, Any] | None:
        if not (module := private.load("server_app", "the routes borrowed from it are refused")):
            return None
        try:
            args = module.arguments(self._settings)
            return module, module.build(self._llm, self._client, args, self._reply_name)
        except Exception:  # No check can cover all that vLLM's handlers read as they start.
            log.exception("vLLM's handlers did not start, so the borrowed routes are refused.")
            return None

    def _reply_name(self) -> str:
        return call.name if (call := _call.get(None)) else self.name

    async def _exchange(self, call: Call, send: Send) -> None:
        """Run the app on one request, and turn its error reply or its exception into ours."""
        module, app = await self._built()
        exchange = _Exchange(call, send)
        token = _call.set(call)
        task = asyncio.create_task(app(exchange.scope, exchange.receive, exchange.send))
        _call.reset(token)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            # vLLM runs a handler in a task of its own, which only a disconnect ends.
            exchange.has_left.set()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            asyncio.get_running_loop().call_later(_ABORT_SECONDS, task.cancel)
            raise
        except (RequestError, EngineDeadError) as error:
            raise translate_error(error) from None
        except Exception as error:
            if hasattr(error, "errors") and hasattr(error, "body"):
                raise  # The HTTP layer knows FastAPI's validation error, and names the field.
            raise _refusal(*module.describe_error(error)) from None
        if exchange.status >= 400:
            raise call.refusal or _refusal(exchange.status, _json_or_text(bytes(exchange.error)))


class _Exchange:
    """The ASGI side of one call. It passes a reply on, and keeps an error's body."""

    def __init__(self, call: Call, send: Send) -> None:
        self.scope = {
            "type": "http",
            # From version 2.4 on, a stream would not listen for a disconnect.
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "method": call.route.method,
            "path": call.route.path,
            "query_string": call.query,
            # The caller's headers stay out. With a request id, it could abort another's request.
            "headers": [(b"content-type", call.content_type.encode())],
        }
        self.has_left = asyncio.Event()
        self.status = 0
        self.error = bytearray()
        self._unread = [call.body]
        self._send = send

    async def receive(self) -> Message:
        if self._unread:
            return {"type": "http.request", "body": self._unread.pop(), "more_body": False}
        await self.has_left.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        if self.status >= 400:
            self.error += message.get("body", b"")
        elif not self.has_left.is_set():
            await self._send(message)


class _Client:
    """The engine client as the handlers see it. Every sequence of theirs passes through `_run`."""

    def __init__(self, llm: AsyncLLM, adapters: Adapters, pause: Pause) -> None:
        self._llm, self._adapters, self._pause = llm, adapters, pause

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def encode(self, prompt: Any, pooling_params: Any, *more: Any, **named: Any) -> Any:
        return self._run(_call.get(), self._llm.encode, prompt, pooling_params, more, named)

    def generate(self, prompt: Any, sampling_params: Any, *more: Any, **named: Any) -> Any:
        return self._run(_call.get(), self._llm.generate, prompt, sampling_params, more, named)

    async def _run(
        self,
        call: Call,
        start: Callable[..., AsyncGenerator[Any]],
        prompt: dict[str, Any],
        params: Any,
        more: tuple[Any, ...],
        named: dict[str, Any],
    ) -> AsyncGenerator[Any]:
        """Run one sequence in the caller's scope and within its places, and count its tokens."""
        usage, is_first, counted = call.usage, True, 0
        async with AsyncExitStack() as stack:
            if call.slots:
                await stack.enter_async_context(call.slots)
            try:
                self._pause.check()
                prompt = self._admitted(prompt, call.cache_scope)
                if call.meter:
                    call.meter.count(len(prompt.get("prompt_token_ids") or ()))
                adapter = self._adapters.hold(call.adapter) if call.adapter else None
            except RequestError as error:
                call.refusal = error
                raise
            if adapter:
                stack.callback(self._adapters.release, adapter)
                named["lora_request"] = adapter.request
            outputs = start(prompt, params, *more, **named)
            async for output in await stack.enter_async_context(aclosing(outputs)):
                if is_first:
                    length, cached = len(output.prompt_token_ids or ()), output.num_cached_tokens
                    usage.prompt_tokens += length
                    usage.cached_tokens += cached or 0
                    usage.computed_tokens += length - (cached or 0)
                    is_first = False
                if isinstance(output.outputs, list):
                    count = sum(len(each.token_ids) for each in output.outputs)
                    usage.completion_tokens += count - counted
                    counted = 0 if params.output_kind == RequestOutputKind.DELTA else count
                else:
                    _count_vectors(call, output.outputs.data.nbytes)
                yield output

    def _admitted(self, prompt: dict[str, Any], scope: str) -> dict[str, Any]:
        """Return the prompt with its caches keyed by the scope, or refuse its token ids."""
        parts = {"encoder_prompt", "decoder_prompt"} & prompt.keys()
        prompt = prompt | {name: self._admitted(prompt[name], scope) for name in parts}
        check_vocabulary(prompt, self._llm.model_config.get_vocab_size())
        if scope:
            # A handler's salt can mean something to the scheduler, so it stays in front.
            salt = prompt.get("cache_salt") or ""
            prompt["cache_salt"] = (salt and f"{salt}:") + scoped_salt(scope, salt)
        if scope and (hashes := prompt.get("mm_hashes")):
            # vLLM caches an image's encoding under its hash alone, whatever the salt.
            prompt["mm_hashes"] = {
                kind: [scoped_salt(scope, each) for each in of_kind]
                for kind, of_kind in hashes.items()
            }
        return prompt


def _count_vectors(call: Call, size: int) -> None:
    call.vector_bytes_left -= size
    if call.vector_bytes_left < 0:
        reason = "the reply's vectors have more bytes than --max-body-bytes. Send less at a time."
        call.refusal = RequestError("input", reason, code="limit_exceeded")
        raise call.refusal


def check_vocabulary(prompt: dict[str, Any], size: int) -> None:
    """Refuse an id that the model has no embedding for, since it would kill the engine.

    vLLM's own check, which the fast path turns off, passes any id that the tokenizer has. A
    tokenizer can have more than its model, and those are safe only where media take their place.
    """
    ids = prompt.get("prompt_token_ids")
    if ids and max(ids) >= size:
        ids = list(ids)
        for places in (prompt.get("mm_placeholders") or {}).values():
            for place in places:
                ids[place.offset : place.offset + place.length] = [0] * place.length
    if ids and not 0 <= min(ids) <= max(ids) < size:
        reason = f"A token id is outside this model's vocabulary (0 to {size - 1})."
        raise RequestError(None, reason)


def _json_or_text(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        return body.decode(errors="replace")


def _refusal(status: int, reply: Any) -> RequestError:
    """Turn any of the shapes in which vLLM's handlers report an error into ours."""
    detail = reply.get("error", reply) if isinstance(reply, dict) else reply
    described = detail if isinstance(detail, dict) else {}
    reason = first_line(Exception(described.get("message", detail)))
    param = described.get("param")
    code = {503: "engine_unavailable", 404: "not_found"}.get(status, "invalid_value")
    if status == 501:  # The model lacks a feature. A client must not retry that.
        status, code = 400, "unsupported_route"
    elif status >= 500 and status != 503:
        code, reason = "engine_error", f"vLLM failed: {reason}"
    error = RequestError(param and shorten(str(param)), reason, code=code)
    error.status = status
    return error
