"""Generate text on another server."""

import asyncio
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from endturn.backends.base import Backend, Generates
from endturn.backends.explanation import Explanation, sourced
from endturn.core.chunk import Usage
from endturn.core.conversation import Chat, Tool
from endturn.core.errors import RequestError, shorten
from endturn.core.metering import current_meter
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams, is_empty
from endturn.core.reply import Reply, Sink
from endturn.core.request import NO_ROUTING, Request
from endturn.generation.prepare.chats import check_tool_choice
from endturn.generation.prepare.logprob_limit import check_logprobs
from endturn.generation.prepare.media.limits import MediaPolicy
from endturn.generation.prepare.media.loading import audio_seconds, load_media
from endturn.generation.prepare.parameters import Support, withhold_tokens
from endturn.generation.prepare.roles import RoleVerdict, refuse_role, screen_roles, unless_typo
from endturn.model.checkpoint import Checkpoint
from endturn.upstreams.base import EventReader, RemoteEngine
from endturn.upstreams.transport import Events, cut_short, malformed

_SENT_UNASKED = ("reasoning_effort", "enable_thinking", "chat_template_kwargs")
_BUDGET = "thinking_token_budget"
_REFUSAL_SECONDS = 3


class RemoteBackend(Backend, Generates):
    """Checks a request, forwards it to the upstream, and reads the upstream's events as chunks."""

    engine: RemoteEngine

    def __init__(
        self,
        engine: RemoteEngine,
        checkpoint: Checkpoint | None,
        sampling_defaults: Mapping[str, Any],
        media: MediaPolicy,
        max_logprobs: int,
        max_logprobs_per_request: int,
    ) -> None:
        self.engine = engine
        self.checkpoint = checkpoint
        self.supported = engine.params
        self.defaults = GenerationParams(**{**engine.defaults, **sampling_defaults})
        self._support = Support(
            engine.name, self.supported, self.defaults, max_logprobs=max_logprobs
        )
        self._default_sources = dict.fromkeys(sampling_defaults, "operator")
        self._media_policy = media
        self._max_logprobs = max_logprobs_per_request

    def default_of(self, name: str) -> Any:
        is_ours = name in self.defaults.model_fields_set  # Otherwise the upstream has its own.
        return super().default_of(name) if is_ours else None

    async def start(self, request: Request, objections: Objections, *, heavy: bool) -> Reply:
        try:
            return await self._start(request, objections, heavy)
        except RequestError as error:
            # vLLM refuses any budget unless it has a reasoning parser, which it does not publish.
            if error.code != "upstream_refused" or "reasoning_config" not in str(error):
                raise
        if request.params.asks_for(_BUDGET):
            objections.reject_if_strict(
                _BUDGET, "the upstream was started without a reasoning parser."
            )
        params = request.params.model_copy(update={_BUDGET: None})
        return await self._start(replace(request, params=params), objections, heavy)

    async def _start(self, request: Request, objections: Objections, heavy: bool) -> Reply:
        salt = request.cache_salt
        if heavy:
            request, route, body = await asyncio.to_thread(self._prepare, request, objections)
        else:
            request, route, body = self._prepare(request, objections)
        media = chat.media if isinstance(chat := request.prompts[0], Chat) else ()
        # The media are checked here, or a caller could make the upstream fetch from any host.
        seconds = audio_seconds(await load_media(media, self._media_policy, salt))
        if meter := current_meter.get():
            text_bytes = max(len(body) - sum(len(part.url) for part in media), 0)
            await meter.admit_estimate(text_bytes, request.sequences, request.params.max_tokens)
        choices = len(request.prompts) * request.params.n
        reply = Reply(choices, request.params, hides_reasoning=request.hides_reasoning)
        reply.usage.audio_seconds = seconds
        reader = self.engine.reader(request, reply.usage)
        shares_cache = request.routing.cache_scope and "cache_salt" not in self.supported
        masked = reply.usage if shares_cache else None
        reply.own(events := self.engine.upstream.open(route, body, request.routing.trace_headers))
        reply.opening = events.opening
        reply.add(partial(_forward, events, reader, choices, masked))
        if request.params.asks_for(_BUDGET):  # `start` can retry only if it sees the refusal.
            try:
                await reply.opens_within(_REFUSAL_SECONDS)
            except BaseException:
                await reply.aclose()
                raise
        return reply

    async def explain(self, request: Request, objections: Objections) -> Explanation:
        # An explanation shows the caller's own salt, and not the one that its scope makes of it.
        unscoped = replace(request, routing=NO_ROUTING)
        sent, route, body = await asyncio.to_thread(self._prepare, unscoped, objections)
        if isinstance(chat := sent.prompts[0], Chat):
            await load_media(chat.media, self._media_policy, request.cache_salt)
        return Explanation(
            upstream_request={"route": route, "body": await asyncio.to_thread(from_json, body)},
            parameters=sourced(sent.params, request.params, self.defaults, self._default_sources),
            stop_tokens=self.checkpoint.end_tokens if self.checkpoint else (),
        )

    def _bounded(
        self, request: Request, params: GenerationParams, objections: Objections
    ) -> GenerationParams:
        """Fill in `max_tokens` where the upstream needs it, and check the limit on logprobs."""
        limit = request.default_max_tokens or self.engine.defaults.get("max_tokens")
        # This upstream does not read a missing value as "no limit".
        if limit and params.max_tokens is None:
            if "max_tokens" in request.params.model_fields_set:
                objections.reject_if_strict(
                    "max_tokens", "the upstream needs a number here, not -1."
                )
            params = params.model_copy(update={"max_tokens": limit})
        # Only the upstream knows a text's token count and the context length.
        lengths = [len(prompt) if isinstance(prompt, list) else 0 for prompt in request.prompts]
        check_logprobs(params, lengths * request.batch_size, sys.maxsize, self._max_logprobs)
        return params

    def _prepare(self, request: Request, objections: Objections) -> tuple[Request, str, bytes]:
        """Return the request as the upstream will get it, with its route and its JSON."""
        engine, format = self.engine, request.response_format
        params = self._bounded(request, self._support.resolve(request, objections), objections)
        if request.routing.cache_scope and "cache_salt" in self.supported:
            params = params.model_copy(update={"cache_salt": request.cache_salt})
        if request.hides_reasoning:
            params = withhold_tokens(request, params, objections)
        if request.running_usage:
            # An upstream's usage is known only at the end. Load testers send this unasked.
            objections.ignore("stream_options.continuous_usage_stats")
        screen = _Screen(engine, objections)
        if format and not screen.passes("response_format"):
            format = None
        first = request.prompts[0]
        prompts = [screen.chat(first)] if isinstance(first, Chat) else request.prompts
        request = replace(request, prompts=prompts, params=params, response_format=format)
        route, body = engine.write(request, objections)
        return request, route, to_json(body)


@dataclass(frozen=True, slots=True)
class _Screen:
    """Removes from a request what the engine cannot carry, and objects to each field by name."""

    engine: RemoteEngine
    objections: Objections

    def passes(self, feature: str, param: str = "", *, is_off: bool = False) -> bool:
        """Say whether the engine has the feature, and object if it does not.

        A switch that `is_off` is named and never refused, because UIs send those unasked.
        """
        if feature in self.engine.features:
            return True
        reason = f"the {self.engine.name} engine cannot apply it."
        if is_off:
            self.objections.ignore(param or feature)
        elif feature in _SENT_UNASKED:
            self.objections.reject_if_strict(param or feature, reason)
        else:
            self.objections.reject_unless_warn(param or feature, reason)
        return False

    def chat(self, chat: Chat) -> Chat:
        chat = check_tool_choice(screen_roles(chat, self.objections, self._role), self.objections)
        chat = self._template(self._tools(chat) if chat.tools else chat)
        if "cache_control" not in self.engine.features and (
            any(m.cache_marks for m in chat.messages) or any(t.cache_control for t in chat.tools)
        ):
            self.objections.ignore("cache_control")
        if chat.keeps_reasoning:
            reason = "the upstream decides which past reasoning it shows."
            self.objections.reject_if_strict(chat.keeps_reasoning, reason)
        effort, thinks = chat.reasoning_effort, chat.enable_thinking
        if effort and not self.passes("reasoning_effort", is_off=effort == "none"):
            effort = None
        if thinks is not None and not self.passes("enable_thinking", is_off=not thinks):
            thinks = None
        return replace(chat, reasoning_effort=effort, enable_thinking=thinks)

    def _role(self, role: str) -> RoleVerdict:
        if self.engine.takes_any_role:
            return unless_typo(role)
        return refuse_role(role, f"the {self.engine.name} engine has no such role")

    def _tools(self, chat: Chat) -> Chat:
        if chat.tool_choice == "none" and "tool_choice_none" not in self.engine.features:
            return replace(chat, tools=())  # A model that sees no tools calls none.
        if chat.tool_choice == "required" and not self.passes("tool_choice"):
            chat = replace(chat, tool_choice="auto", named_tool=None)
        if not chat.parallel_tool_calls and not self.passes("parallel_tool_calls"):
            chat = replace(chat, parallel_tool_calls=True)
        return replace(chat, tools=[self._tool(tool) for tool in chat.tools])

    def _tool(self, tool: Tool) -> Tool:
        return tool._replace(strict=tool.strict and self.passes("strict", f"{tool.path}.strict"))

    def _template(self, chat: Chat) -> Chat:
        if not chat.add_generation_prompt and not self.passes(
            "continue_final_message" if chat.continue_final_message else "add_generation_prompt"
        ):
            chat = replace(chat, add_generation_prompt=True, continue_final_message=False)
        feature = "chat_template_kwargs"
        if feature in self.engine.features:
            return chat
        for name, value in chat.template_kwargs.items():
            if not is_empty(value):
                self.passes(feature, f"{feature}.{shorten(name)}", is_off=value is False)
        return replace(chat, template_kwargs={})


async def _forward(
    events: Events, reader: EventReader, choices: int, masked: Usage | None, sink: Sink
) -> None:
    """Push the upstream's chunks to the sink. The last one waits for the usage that follows it."""
    unfinished = set(range(choices))
    last = None
    async for event in events:
        try:
            chunks = reader.feed(event)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise malformed() from None
        if masked:  # All our keys share the upstream's cache, and either count would reveal hits.
            masked.cached_tokens = masked.cache_write_tokens = 0
        for chunk in chunks:
            if chunk.index not in unfinished:  # Some servers repeat the finish beside the usage.
                continue
            if chunk.finish_reason:
                unfinished.remove(chunk.index)
            if unfinished:
                sink(chunk)
            else:
                last = chunk
    if last is None:
        raise cut_short()
    sink(last)
