"""Writes whatever a grammar allows, as a model with no sense would."""

import numpy as np
import xgrammar


class Walker:
    def __init__(self, weights):
        """`weights` gives each token of a small vocabulary its appeal."""
        self._tokens = list(weights)
        self._weights = [*weights.values(), 8]
        self.vocabulary = xgrammar.TokenizerInfo([*weights, "</s>"], stop_token_ids=[len(weights)])

    def texts(self, ebnf, rng, count, *, limit):
        """Those of `count` walks that end within the limit."""
        compiled = xgrammar.GrammarCompiler(self.vocabulary, max_threads=1).compile_grammar(ebnf)
        mask = xgrammar.allocate_token_bitmask(1, self.vocabulary.vocab_size)
        for _ in range(count):
            matcher, text = xgrammar.GrammarMatcher(compiled), ""
            for _ in range(limit):
                matcher.fill_next_token_bitmask(mask)
                bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
                allowed = np.flatnonzero(bits[: len(self._weights)]).tolist()
                assert allowed, f"a dead end after {text!r}"
                [token] = rng.choices(allowed, [self._weights[token] for token in allowed])
                matcher.accept_token(token)
                if matcher.is_terminated():
                    yield text
                    break
                text += self._tokens[token]
