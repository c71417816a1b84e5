"""The one way through: a request is checked, prepared and started on a local engine."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from endturn.engines.base import Engine, Sequence
from endturn.errors import RequestError
from endturn.generation.choice import Setting
from endturn.generation.constraints import answer_constraint
from endturn.generation.fanout import fan_out
from endturn.generation.grammar import Constraint, GrammarBuilder
from endturn.generation.logprobs import TokenLabels
from endturn.generation.prompts import Prompt, Prompter
from endturn.generation.reply import Reply
from endturn.generation.sequences import Planner
from endturn.generation.support import NOT_WITH_GRAMMAR, resolve_params
from endturn.model.checkpoint import Checkpoint
from endturn.model.codec import Codec
from endturn.params import NEUTRAL, GenerationParams
from endturn.request import Objections, Request

# What this layer does itself, on top of any engine that takes and returns token ids.
_ON_ANY_ENGINE = {
    *("max_tokens", "n", "add_special_tokens", "truncate_prompt_tokens"),
    *("stop", "stop_token_ids", "end_id", "ignore_eos", "include_stop_str_in_output"),
    *("echo", "exclude_input_from_output", "detokenize", "return_token_ids"),
    *("skip_special_tokens", "spaces_between_special_tokens", "return_perf_metrics"),
}
_GIVEN_LOGPROBS = {
    *("best_of", "use_beam_search", "beam_width"),
    *("length_penalty", "early_stopping", "beam_search_diversity_rate"),
}


@dataclass(frozen=True, slots=True)
class Policy:
    """What the operator has decided for every request."""

    sampling_defaults: Mapping[str, Any]
    template_kwargs: Mapping[str, Any]
    grammar_timeout: float


@dataclass(frozen=True, slots=True)
class _Prepared:
    params: GenerationParams
    work: list[tuple[Prompt, Sequence]]
    constraint: Constraint | None


class Generator:
    def __init__(self, checkpoint: Checkpoint, engine: Engine, policy: Policy) -> None:
        self.engine = engine
        self.checkpoint = checkpoint
        self.codec = Codec(checkpoint)
        self.context_length = engine.capabilities.context_length
        native = engine.capabilities.params
        self.supported = (
            native | _ON_ANY_ENGINE | (_GIVEN_LOGPROBS if "logprobs" in native else set())
        )
        self.defaults = GenerationParams(
            **{k: v for k, v in policy.sampling_defaults.items() if k in self.supported}
        )

        vocab_size = checkpoint.vocab_size
        end_ids = frozenset(token.id for token in checkpoint.end_tokens)
        self.prompter = Prompter(
            self.codec, checkpoint, self.context_length, policy.template_kwargs
        )
        self._planner = Planner(self.codec, end_ids, vocab_size, self.context_length)
        self._labels = TokenLabels(checkpoint)
        self._grammars = GrammarBuilder(
            checkpoint.tokenizer, vocab_size, deadline_s=policy.grammar_timeout
        )
        self._planner.plan([], self.defaults)  # A bad default must not wait for a request to show.

    async def start(self, request: Request, objections: Objections, *, heavy: bool) -> Reply:
        """Raises every refusal now. A `heavy` request is prepared off the event loop."""
        started = time.perf_counter()
        if heavy or request.response_format or request.params.structured_outputs:
            prepared = await asyncio.to_thread(self._prepare, request, objections)
        else:
            prepared = self._prepare(request, objections)
        params = prepared.params
        grammar = await self._grammars.build(prepared.constraint) if prepared.constraint else None

        reply = Reply(choices=len(prepared.work) * params.n)
        end_ids = self._planner.end_ids_for(params)
        try:
            for i, (prompt, sequence) in enumerate(prepared.work):
                if grammar:
                    sequence = replace(sequence, grammar=grammar)
                reply.usage.prompt_tokens += len(prompt.ids)
                setting = Setting(
                    self.codec, self._labels, params, prompt, end_ids, reply.usage, started
                )
                await fan_out(self.engine, sequence, setting, reply, first_index=i * params.n)
        except BaseException:
            await reply.aclose()
            raise
        return reply

    async def aclose(self) -> None:
        await self._grammars.aclose()
        await self.engine.aclose()

    def _prepare(self, request: Request, objections: Objections) -> _Prepared:
        params = resolve_params(
            request, self.defaults, self.engine.name, self.supported, objections
        )
        if params.max_tokens is None and request.default_max_tokens:
            limit = max(request.default_max_tokens, params.min_tokens)
            params = params.model_copy(update={"max_tokens": limit})
        constraint = answer_constraint(request.response_format, params, objections)
        if constraint:
            params = _make_room_for(constraint, params, objections)
        prompts = [self.prompter.build(source, params, objections) for source in request.prompts]
        work = [(prompt, self._planner.plan(prompt.ids, params)) for prompt in prompts]
        return _Prepared(params, work, constraint)


def _make_room_for(
    constraint: Constraint, params: GenerationParams, objections: Objections
) -> GenerationParams:
    if params.searches_beams:
        raise RequestError(
            constraint.param, "beam search cannot apply it.", code="unsupported_parameter"
        )
    clashing = [name for name in NOT_WITH_GRAMMAR if params.asks_for(name)]
    for name in clashing:
        objections.unsupported(name, "it cannot be combined with a constrained answer.")
    return params.model_copy(update={name: NEUTRAL[name] for name in clashing})
