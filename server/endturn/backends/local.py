"""Generate text on a local engine."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from endturn.backends.base import Backend, Generates, Tokenizes
from endturn.backends.explanation import Explanation, Sourced, grouped, sourced, stop_tokens
from endturn.backends.policy import Policy
from endturn.core.concurrency import in_thread
from endturn.core.conversation import Chat
from endturn.core.metering import current_meter
from endturn.core.objections import Objections
from endturn.core.params import NEUTRAL, NOT_WITH, PARAM_INFO, GenerationParams
from endturn.core.reply import Reply
from endturn.core.request import Request
from endturn.engines.base import Engine, EngineRequest
from endturn.generation.decode.choice import ChoiceContext
from endturn.generation.decode.chunk_parser import ChunkParser
from endturn.generation.decode.logprobs import TokenLabels
from endturn.generation.decode.parsing import needs_parser
from endturn.generation.decode.stop_strings import end_strings_for
from endturn.generation.prepare.chats import ChatRenderer
from endturn.generation.prepare.constraints import (
    ToolLimits,
    constrain,
    constrain_after_reasoning,
    drop_conflicting_params,
    report_short_answers,
)
from endturn.generation.prepare.engine_requests import EngineRequestBuilder
from endturn.generation.prepare.fim import NO_FIM, FimEncoder
from endturn.generation.prepare.logprob_limit import check_logprobs
from endturn.generation.prepare.media.attaching import MediaAttacher
from endturn.generation.prepare.parameters import Support, as_defaults, withhold_tokens
from endturn.generation.prepare.prompts import (
    Prompt,
    PromptBuilder,
    adds_special_tokens,
    check_token_ids,
    too_long,
)
from endturn.generation.run.correction import CallGrammars
from endturn.generation.run.dispatch import Dispatcher
from endturn.generation.run.fanout import fan_out
from endturn.generation.run.reasoning_budget import ReasoningLimiter, obstacles_in
from endturn.grammar.builder import GrammarBuilder
from endturn.grammar.constraint import Constraint, Grammar
from endturn.model.checkpoint import Checkpoint
from endturn.model.formats.reading.reply_markers import marker_tokens
from endturn.model.formats.tool_format import ToolFormat
from endturn.model.tokenizer.codec import Codec

log = logging.getLogger(__name__)


def supported_over(native: frozenset[str]) -> frozenset[str]:
    """Return the parameters that take effect: the engine's `native` ones and the server's own."""
    ours = ("server", "logprobs") if "logprobs" in native else ("server",)
    return native | {name for name, about in PARAM_INFO.items() if about.by in ours}


@dataclass(frozen=True, slots=True)
class _Prepared:
    """A request after its checks, its template and its tokenization."""

    planned: EngineRequest
    chat: Chat | None
    prompts: list[Prompt]
    constraint: Constraint | None
    after_reasoning: Constraint | None
    hides_reasoning: bool
    shown: Chat | None
    """The chat as the prompt shows it. A grammar may have changed the tools of `chat` since."""


class LocalBackend(Backend, Generates, Tokenizes):
    """Checks a request, builds its prompt and grammar, and starts its sequences on the engine.

    The engine sees only token ids. Templates, stop strings and the parsing of reasoning and tool
    calls come from `generation/`, so they behave the same on every engine.
    """

    engine: Engine
    context_length: int

    def __init__(self, checkpoint: Checkpoint, engine: Engine, policy: Policy) -> None:
        self.engine = engine
        self.checkpoint = checkpoint
        self.context_length = engine.capabilities.context_length
        self.max_sequences = engine.capabilities.max_sequences
        self.adapters = engine.capabilities.adapters
        self.takes_routing = engine.capabilities.takes_routing
        self.supported = supported_over(engine.capabilities.params)
        if not policy.trusts_processor_kwargs:  # They can make an image use any amount of memory.
            self.supported -= {"mm_processor_kwargs"}
        obstacles = obstacles_in(checkpoint.format) | ({} if checkpoint.fim else {"suffix": NO_FIM})
        self.supported -= set(obstacles)
        usable = {k: v for k, v in policy.sampling_defaults.items() if k in self.supported}
        self.defaults = as_defaults(usable)
        for name, value in policy.sampling_defaults.items():
            if name not in usable and value != NEUTRAL[name]:
                reason = obstacles.get(name, "this engine cannot apply it.")
                log.warning("The default %s=%s is unused: %s", name, value, reason)

        conflict_in = engine.capabilities.conflict_in
        self._support = Support(
            engine.name,
            self.supported,
            self.defaults,
            conflict_in,
            obstacles,
            policy.max_logprobs,
            checkpoint.vocab_size,
        )
        codec = Codec(checkpoint, policy.token_cache_bytes, tries_fastokens=True)
        vocab_size = checkpoint.vocab_size
        end_ids = frozenset(token.id for token in checkpoint.end_tokens)
        self._codec = codec
        self._format = checkpoint.format
        added = checkpoint.tokenizer.get_added_vocab()
        self._marker_tokens = marker_tokens(self._format, added, codec.special_texts)
        self._end_strings = checkpoint.end_strings
        self._media = MediaAttacher(checkpoint, engine, policy.media)
        self._default_sources = policy.default_sources
        self._max_logprobs = policy.max_logprobs_per_request
        self._chats = ChatRenderer(
            codec,
            checkpoint.template,
            self._format,
            policy.template_kwargs,
            engine.capabilities.media,
        )
        fim = FimEncoder(codec, checkpoint.fim, self.context_length) if checkpoint.fim else None
        self._prompts = PromptBuilder(codec, self._chats, vocab_size, self.context_length, fim)
        self._planner = EngineRequestBuilder(codec, end_ids, vocab_size, self.context_length)
        self._labels = TokenLabels(checkpoint)
        self._grammars = GrammarBuilder(
            checkpoint.tokenizer,
            vocab_size,
            deadline_s=policy.grammar_timeout,
            ms_per_token=policy.grammar_ms_per_token,
        )
        level = policy.tool_strict_level
        self._tool_limits = ToolLimits(
            policy.grammar_timeout, policy.max_tool_grammar_bytes, level == "parameter"
        )
        self._corrections = None
        calls = self._format.tools
        # An external parser returns new text, in which a fault's place says nothing about tokens.
        is_ours = isinstance(calls, ToolFormat) and not self._format.delegates_reasoning
        if "structured_outputs" in self.supported and is_ours:
            end_texts = [token.text for token in checkpoint.end_tokens]
            self._corrections = CallGrammars(
                self._grammars, self._format, end_texts, self._tool_limits, level == "auto"
            )
        self._hides_unused_tools = policy.hides_unused_tools
        self._writes_ids = isinstance(calls, ToolFormat) and calls.has_ids
        ending = engine.capabilities.reasoning_ending
        tokens = self._marker_tokens.pattern
        self._reasoning = ReasoningLimiter(codec, self._format, tokens, self._grammars, ending)
        self._planner.plan(self.defaults)  # A bad default fails here, at start-up.

    async def start(self, request: Request, objections: Objections, *, heavy: bool) -> Reply:
        started = time.perf_counter()
        prepared, grammar = await self._make_ready(request, objections, heavy)
        params, chat, prompts = prepared.planned.params, prepared.chat, prepared.prompts
        if meter := current_meter.get():
            tokens = sum(len(prompt.ids) for prompt in prompts)
            await meter.admit(tokens, request.sequences, prepared.planned.max_tokens)
        reply = Reply(len(prompts) * params.n, params, hides_reasoning=prepared.hides_reasoning)
        corrections = self._corrections_for(prepared, request.routing.cache_scope)
        if params.min_tokens and (grammar or corrections):
            report_short_answers(reply, objections)
        if params.min_tokens and grammar and request.stream:
            objections.ignore("min_tokens")  # The header leaves before it is known to hold.
        try:
            for i, prompt in enumerate(prompts):
                sequence = self._planner.place(
                    prepared.planned,
                    prompt,
                    grammar=grammar,
                    adapter=request.adapter,
                    routing=request.routing,
                )
                reply.usage.prompt_tokens += len(prompt.ids)
                reply.usage.audio_seconds += prompt.audio_seconds
                parsers = self._parsers(
                    chat, prompt, params, reply, grammar is not None, request.stream
                )
                context = ChoiceContext(
                    self._codec,
                    self._labels,
                    params,
                    prompt,
                    self._planner.end_ids_for(params, prompt),
                    reply.usage,
                    started,
                    parsers,
                    end_strings_for(request, params, self._end_strings),
                )
                engine, after = Dispatcher(self.engine, chat, reply.usage), prepared.after_reasoning
                limit = self._reasoning.limit_for(engine, sequence, prompt, chat, after)
                await fan_out(engine, sequence, context, reply, i * params.n, limit, corrections)
        except BaseException:
            await reply.aclose()
            raise
        return reply

    async def explain(self, request: Request, objections: Objections) -> Explanation:
        prepared, grammar = await self._make_ready(request, objections, heavy=True)
        [prompt], chat, params = prepared.prompts, prepared.chat, prepared.planned.params
        assert self.checkpoint
        assert chat
        sequence = self._planner.place(prepared.planned, prompt)
        parameters = sourced(params, request.params, self.defaults, self._default_sources)
        if params.max_tokens is None or sequence.max_tokens < params.max_tokens:
            fills = len(prompt.ids) + sequence.max_tokens == self.context_length
            parameters["max_tokens"] = Sourced(
                sequence.max_tokens, "context" if fills else "server"
            )
        return Explanation(
            prompt=await asyncio.to_thread(self._codec.decode, prompt.ids),
            prompt_tokens=len(prompt.ids),
            parameters=parameters,
            template_variables={
                name: Sourced(value, "request" if is_asked else "operator")
                for name, value, is_asked in self._chats.traced_variables(chat)
            },
            stop_tokens=stop_tokens(sequence.stop_ids, self.checkpoint, parameters),
            stop_strings=end_strings_for(request, params, self._end_strings),
            has_grammar=grammar is not None,
            adaptations=grouped(await asyncio.to_thread(self._chats.adaptations, chat)),
        )

    async def tokenize(
        self, source: Chat | str, add_special_tokens: bool | None, objections: Objections, salt: str
    ) -> list[int]:
        chat = None
        if isinstance(source, Chat):
            chat = self._screen_chat(source, self.defaults, objections)

        def encode() -> list[int]:
            text = self._chats.render(chat, objections) if chat else str(source)
            special = adds_special_tokens(source, add_special_tokens)
            return self._codec.encode_all(text, add_special_tokens=special, salt=salt)

        prompt = Prompt(await asyncio.to_thread(encode))
        if chat and chat.media:
            params = self.defaults.model_copy(update={"add_special_tokens": add_special_tokens})
            prompt = await self._with_media(prompt, chat, params, salt, objections)
        return prompt.ids

    async def detokenize(self, ids: list[int]) -> str:
        check_token_ids("tokens", ids, self._prompts.vocab_size)
        return await asyncio.to_thread(self._codec.decode, ids)

    async def aclose(self) -> None:
        try:
            await self._grammars.aclose()
        finally:
            await super().aclose()

    async def _make_ready(
        self, request: Request, objections: Objections, heavy: bool
    ) -> tuple[_Prepared, Grammar | None]:
        """Prepare the request, compile its grammar and load its media."""
        if heavy or request.has_schemas:
            prepared = await in_thread(self._prepare, request, objections)
        else:
            prepared = self._prepare(request, objections)
        params, chat, prompts = prepared.planned.params, prepared.chat, prepared.prompts
        grammar = await self._grammars.build(prepared.constraint) if prepared.constraint else None
        if chat and chat.media:
            prompts = [
                await self._with_media(
                    prompts[0], prepared.shown or chat, params, request.cache_salt, objections
                )
            ]
            if len(prompts[0].ids) >= self.context_length:
                raise too_long("messages", len(prompts[0].ids), self.context_length)
            prepared = replace(prepared, prompts=prompts)
        elif params.mm_processor_kwargs:  # Clients that set it also send it without media.
            objections.ignore("mm_processor_kwargs")
        return prepared, grammar

    def _prepare(self, request: Request, objections: Objections) -> _Prepared:
        """Do the preparation that needs no I/O. This may run in a thread."""
        first = request.prompts[0]
        chat = None
        if isinstance(first, Chat):
            chat = self._screen_chat(first, request.params, objections)
        if chat and chat is not first:
            request = replace(request, prompts=[chat])
        params = self._support.resolve(request, objections)
        salt = request.cache_salt
        prompts = self._prompts.build_all(request.prompts, params, objections, salt)
        obstacle = "beam search cannot apply it." if params.searches_beams else None
        if "structured_outputs" not in self.supported:
            obstacle = f"the {self.engine.name} engine cannot enforce it."
        tail = prompts[0].tail
        constraint, tools = constrain(
            request, params, self._format, tail, obstacle, objections, self._tool_limits
        )
        shown = chat
        if chat and constraint:
            chat = replace(chat, tools=tools)
        after = None
        if constraint:
            params = drop_conflicting_params(params, tools, objections)
            params, after = constrain_after_reasoning(
                request, params, self._format, objections, self._tool_limits
            )
        if hides_reasoning := request.hides_reasoning and self._format.may_reason_after(tail):
            params = withhold_tokens(request, params, objections)
        planned = self._planner.plan(params)
        lengths = [len(prompt.ids) for prompt in prompts] * request.batch_size
        longest = check_logprobs(params, lengths, self.context_length, self._max_logprobs)
        if longest < planned.max_tokens:
            planned = replace(planned, max_tokens=longest)
        return _Prepared(planned, chat, prompts, constraint, after, hides_reasoning, shown)

    def _screen_chat(self, chat: Chat, params: GenerationParams, objections: Objections) -> Chat:
        """Return the chat without the media and tool settings that this model cannot take."""
        chat = self._media.screen(chat, objections)
        return self._chats.settle_tools(chat, objections, can_bar=self._can_bar(chat, params))

    def _can_bar(self, chat: Chat, params: GenerationParams) -> bool:
        """Whether the tools that `tool_choice` rules out can stay in the prompt."""
        wanted = not self._hides_unused_tools if chat.tool_choice == "none" else chat.barred_tools
        if not wanted or self._format.delegate:
            return False
        return self._can_correct(params) and self._can_correct(self.defaults)

    def _can_correct(self, params: GenerationParams) -> bool:
        has_conflict = params.searches_beams or any(map(params.asks_for, NOT_WITH["grammar"]))
        return self._corrections is not None and not has_conflict

    async def _with_media(
        self,
        prompt: Prompt,
        chat: Chat,
        params: GenerationParams,
        salt: str,
        objections: Objections,
    ) -> Prompt:
        def encode(chat: Chat) -> list[int]:
            text = self._chats.render(chat, Objections.silent())
            special = adds_special_tokens(chat, params.add_special_tokens)
            return self._codec.encode_all(text, add_special_tokens=special, salt=salt)

        settings = params.mm_processor_kwargs
        return await self._media.attach(prompt, chat, encode, settings, salt, objections)

    def _corrections_for(self, prepared: _Prepared, cache_scope: str) -> CallGrammars | None:
        """Return what corrects the request's calls, unless a grammar is in force or cannot be."""
        chat, corrections = prepared.chat, self._corrections
        if not (chat and corrections) or prepared.constraint:
            return None
        is_needed = chat.barred_tools or (chat.tools and not corrections.only_barred)
        if not (is_needed and self._can_correct(prepared.planned.params)):
            return None
        return replace(corrections, tools=chat.tools, cache_scope=cache_scope)

    def _parsers(
        self,
        chat: Chat | None,
        prompt: Prompt,
        params: GenerationParams,
        reply: Reply,
        constrained: bool,
        is_streamed: bool,
    ) -> Callable[[], ChunkParser] | None:
        """Return a function that makes each choice's parser, or None if the text needs none."""
        if chat is None:
            return None
        format, tail, tokens, tools = self._format, prompt.tail, self._marker_tokens, chat.tools
        # A grammar that allows no call may ask for an answer that looks like one.
        barred = () if constrained and not tools else chat.barred_tools
        if not needs_parser(format, tail, tools or barred, constrained=constrained):
            return None
        past = chat.messages if tools and self._writes_ids else ()
        if not params.skip_special_tokens:
            tokens = tokens._replace(hidden=None)
        variables = self._chats.variables(chat) if format.delegate else None
        return partial(
            ChunkParser,
            format,
            tail,
            tools,
            tokens,
            reply.usage,
            variables,
            constrained=constrained,
            barred=barred,
            is_streamed=is_streamed,
            past_ids={call.id for message in past for call in message.tool_calls},
        )
