"""Convert an `EngineRequest` to vLLM's `SamplingParams`.

vLLM's core decodes them with strict types in a thread that dies silently on a mismatch, so every
value here comes from validated parameters. Only `extra_args`, which has no types, holds JSON.
"""

import json
from dataclasses import asdict, replace
from typing import Any

import vllm
from transformers import PreTrainedTokenizerBase
from vllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

from endturn.engines.base import EngineRequest
from endturn.engines.logits import Bans, Narrowing, is_greedy
from endturn.grammar import tags
from endturn.grammar.constraint import Grammar

BANS_KEY = "endturn_bans"
NARROWING_KEY = "endturn_narrowing"
COST_KEY = "endturn_grammar_cost"
"""The key of the cost limit in a request's `extra_args`, and the `stop_reason` for exceeding it."""
TRANSFERS = ("kv_transfer_params", "ec_transfer_params")
# vLLM raises any lower temperature to this one.
LOWEST_TEMPERATURE = 0.01


def to_sampling_params(
    sequence: EngineRequest, *, blanks: bool, budget: int | None = None
) -> SamplingParams:
    """Convert the request. `budget` is the limit on reasoning tokens, if vLLM is to apply it."""
    params = sequence.params
    extra_args: dict[str, Any] = dict(params.vllm_xargs)
    for name in TRANSFERS:
        if transfer := getattr(params, name):
            extra_args[name] = transfer
    if bans := Bans.of(sequence):
        extra_args[BANS_KEY] = asdict(bans)
    if sequence.grammar:
        extra_args[COST_KEY] = sequence.grammar.ms_per_token

    distribution: dict[str, float] = {}
    if is_greedy(params):
        distribution["temperature"] = 0.0
    elif params.top_p_decay < 1:
        # top_p comes last, so our processor also takes over the three steps before it.
        extra_args[NARROWING_KEY] = asdict(Narrowing.of(params))
    elif params.temperature < LOWEST_TEMPERATURE:
        # min_p goes with the temperature, since the V1 runner applies its own before our processor.
        extra_args[NARROWING_KEY] = asdict(replace(Narrowing.of(params), top_k=0, top_p=1.0))
        distribution = {"top_k": params.top_k, "top_p": params.top_p}
    else:
        distribution = {
            "temperature": params.temperature,
            "min_p": params.min_p,
            "top_k": params.top_k,
            "top_p": params.top_p,
        }

    repetition = None
    if rule := params.repetition_detection:
        repetition = RepetitionDetectionParams(
            max_pattern_size=rule.max_pattern_size,
            min_pattern_size=rule.min_pattern_size,
            min_count=rule.min_count,
        )

    return SamplingParams(
        **distribution,
        seed=sequence.seed,
        max_tokens=sequence.max_tokens,
        min_tokens=params.min_tokens,
        thinking_token_budget=budget,
        repetition_detection=repetition,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=dict(sequence.bias) or None,
        allowed_token_ids=list(params.allowed_token_ids) or None,
        structured_outputs=to_structured_outputs(sequence.grammar, blanks),
        # Our ids are the whole stop set, so vLLM's own end tokens are ignored. A grammar can always
        # end on one of vLLM's, though, and generation must then stop.
        stop_token_ids=list(sequence.stop_ids),
        ignore_eos=sequence.grammar is None,
        logprobs=None if sequence.scored_ids else sequence.logprobs,
        logprob_token_ids=list(sequence.scored_ids) or None,
        prompt_logprobs=sequence.prompt_logprobs,
        extra_args=extra_args or None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def bans_in(params: SamplingParams) -> Bans | None:
    settings = (params.extra_args or {}).get(BANS_KEY)
    return Bans(**settings) if settings else None


def narrowing_in(params: SamplingParams) -> Narrowing | None:
    settings = (params.extra_args or {}).get(NARROWING_KEY)
    return Narrowing(**settings) if settings else None


def blanks_special_tokens(tokenizer: object) -> bool:
    """Whether vLLM, with this tokenizer, compiles EBNF for a vocabulary without special tokens."""
    # Mistral's tokenizer and PLaMo's bring vocabularies of their own, which vLLM leaves whole.
    is_usual = isinstance(tokenizer, PreTrainedTokenizerBase)
    is_usual &= not hasattr(tokenizer, "init_xgrammar")
    return is_usual and vllm.__version_tuple__[:2] >= (0, 35)


def to_structured_outputs(grammar: Grammar | None, blanks: bool) -> StructuredOutputsParams | None:
    """Choose the grammar's form. `blanks` is the result of `blanks_special_tokens`."""
    if grammar is None:
        return None
    if blanks and grammar.plain:
        return StructuredOutputsParams(grammar=grammar.plain)
    # A structural tag always gets the whole vocabulary.
    tag = {"type": "structural_tag", "format": tags.grammar(grammar.guarded)}
    return StructuredOutputsParams(structural_tag=json.dumps(tag))
