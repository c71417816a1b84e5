"""Compile grammars for the engines that apply them in this process."""

import asyncio
from collections.abc import Collection
from functools import cached_property

import xgrammar

from endturn.grammar.constraint import COMPILED_CACHE_MIB, Grammar
from endturn.grammar.cost import trim_heap
from endturn.grammar.matcher import Matcher
from endturn.model.checkpoint import Checkpoint

_CACHE_BYTES = COMPILED_CACHE_MIB * 2**20


class GrammarCompiler:
    """Compiles grammars for one checkpoint's vocabulary. xgrammar caches the results."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    async def matcher(self, grammar: Grammar | None, stop_ids: Collection[int]) -> Matcher | None:
        """Return a new matcher for one sequence, which may end on any of `stop_ids`."""
        if not grammar:
            return None
        return Matcher(grammar, await asyncio.to_thread(self._compile, grammar), stop_ids)

    def _compile(self, grammar: Grammar) -> xgrammar.CompiledGrammar:
        trim_heap()
        if grammar.plain:
            return self._without_special_tokens.compile_grammar(grammar.plain)
        return self._with_special_tokens.compile_grammar(grammar.guarded)

    @cached_property
    def _with_special_tokens(self) -> xgrammar.GrammarCompiler:
        return xgrammar.GrammarCompiler(self._vocabulary(), cache_limit_bytes=_CACHE_BYTES)

    @cached_property
    def _without_special_tokens(self) -> xgrammar.GrammarCompiler:
        whole, added = self._vocabulary(), self._checkpoint.tokenizer.added_tokens_decoder
        special = {token_id for token_id, token in added.items() if token.special}
        # xgrammar never allows a token with no text, unless it is a stop token.
        texts = [b"" if i in special else text for i, text in enumerate(whole.decoded_vocab)]
        vocabulary = xgrammar.TokenizerInfo(
            texts, vocab_size=whole.vocab_size, stop_token_ids=whole.stop_token_ids
        )
        return xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=_CACHE_BYTES)

    def _vocabulary(self) -> xgrammar.TokenizerInfo:
        checkpoint = self._checkpoint
        return xgrammar.TokenizerInfo.from_huggingface(
            checkpoint.tokenizer,
            vocab_size=checkpoint.vocab_size,
            stop_token_ids=[token.id for token in checkpoint.end_tokens] or None,
        )
