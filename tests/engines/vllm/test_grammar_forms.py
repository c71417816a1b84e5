"""vLLM's own xgrammar backend, given each grammar in the form that we send."""

from types import SimpleNamespace

import pytest
import xgrammar

pytest.importorskip("vllm")

from vllm.config import StructuredOutputsConfig
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.request import get_structured_output_key

from endturn.engines.vllm.sampling import blanks_special_tokens, to_structured_outputs
from endturn.grammar.convert import to_ebnf
from endturn.grammar.special_tokens import SpecialTokens, guard
from tests.support.models import END_OF_TURN, START_OF_TURN, VOCAB_SIZE


def test_vllm_allows_a_special_token_only_where_it_is_named(tokenizer):
    config = SimpleNamespace(
        structured_outputs_config=StructuredOutputsConfig(),
        model_config=None,
        speculative_config=None,
    )
    backend = XgrammarBackend(config, tokenizer, VOCAB_SIZE)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    special_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = SpecialTokens(vocabulary, special_ids)

    def special_after(text, kind, value):
        grammar = guard(to_ebnf(kind, value, vocabulary), special)
        params = to_structured_outputs(grammar, blanks_special_tokens(tokenizer))
        matcher = backend.compile_grammar(*get_structured_output_key(params))
        assert matcher.accept_tokens("", tokenizer.encode(text))
        mask = xgrammar.allocate_token_bitmask(1, VOCAB_SIZE)
        matcher.fill_bitmask(mask, 0)
        return {i for i in special_ids if mask[0, i // 32] >> i % 32 & 1}

    assert special_after('"a', "json", {"type": "string"}) == set()
    assert special_after('"a"', "json", {"type": "string"}) == {END_OF_TURN}
    assert special_after("a", "regex", r".*<\|im_start\|>") == {START_OF_TURN}
