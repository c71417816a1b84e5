"""Decides which tokens a sequence may take next.

Fixed bans go to llama-server with each request. A grammar, banned words and n-grams ban different
tokens at each step, so each sampled token is checked against them here. llama-server's own grammars
lack constructs that we need, and it silently drops one that fails to parse.
"""

import math

import numpy as np
from numpy.typing import NDArray

from endturn.engines.base import EngineRequest, dead_end
from endturn.engines.history import BanTracker
from endturn.grammar.matcher import Matcher


class TokenFilter:
    def __init__(self, sequence: EngineRequest, matcher: Matcher | None, vocab_size: int) -> None:
        self._sequence = sequence
        self._vocab_size = vocab_size
        self._matcher = matcher
        self._bans = BanTracker(sequence)
        self.may_reject = bool(matcher or self._bans.is_active)

    def accept(self, token: int, *, masked: bool) -> bool:
        """Take the token if it is legal. `masked` says that it was sampled under `full_mask`."""
        # The matcher would accept a special token inside a string. Only its mask refuses one.
        if not masked and (token in self._bans.banned_next() or not self._grammar_mask()[token]):
            return False
        if self._matcher and not self._matcher.accept(token):
            raise dead_end()
        self._bans.append(token)
        return True

    def fixed_bans(self, produced: int) -> list[int]:
        return _banned(self._allowed(produced))

    def full_mask(self, produced: int) -> list[int]:
        """Return every token that may not come next."""
        legal = self._grammar_mask()
        allowed = self._allowed(produced) & legal
        if self._matcher and not allowed.any():  # A complete grammar ends despite min_tokens.
            allowed = self._allowed(self._sequence.params.min_tokens) & legal
        narrowed = allowed.copy()
        narrowed[list(self._bans.banned_next())] = False
        # As on the other engines, word and n-gram bans are skipped if they would leave no token.
        return _banned(narrowed if narrowed.any() else allowed)

    def _grammar_mask(self) -> NDArray[np.bool_]:
        if not self._matcher:
            return np.ones(self._vocab_size, dtype=bool)
        return self._matcher.mask(self._vocab_size)

    def _allowed(self, produced: int) -> NDArray[np.bool_]:
        sequence, params = self._sequence, self._sequence.params
        allowed = np.full(self._vocab_size, not params.allowed_token_ids)
        allowed[list(params.allowed_token_ids)] = True
        allowed[[token for token, bias in sequence.bias.items() if bias == -math.inf]] = False
        if produced < params.min_tokens:
            allowed[list(sequence.stop_ids)] = False
        return allowed


def _banned(allowed: NDArray[np.bool_]) -> list[int]:
    if not allowed.any():
        raise dead_end()
    banned: list[int] = np.flatnonzero(~allowed).tolist()
    return banned
