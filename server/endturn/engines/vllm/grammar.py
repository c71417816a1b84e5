"""Convert a sequence's grammar to the form that vLLM takes."""

import json

import vllm
from transformers import PreTrainedTokenizerBase
from vllm.sampling_params import StructuredOutputsParams

from endturn.grammar import tags
from endturn.grammar.constraint import Grammar

COST_KEY = "endturn_grammar_cost"
"""The key of the cost limit in a request's `extra_args`, and the `stop_reason` for exceeding it."""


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
