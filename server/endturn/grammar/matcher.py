"""Follow a grammar token by token, within its limit on cost."""

from collections.abc import Collection

import numpy as np
import xgrammar
from numpy.typing import NDArray

from endturn.grammar.constraint import Grammar
from endturn.grammar.cost import CostMeter, too_slow_error


class Matcher:
    """Tracks one sequence's position in its grammar."""

    def __init__(
        self, grammar: Grammar, compiled: xgrammar.CompiledGrammar, stop_ids: Collection[int]
    ) -> None:
        self._matcher = xgrammar.GrammarMatcher(
            compiled, override_stop_tokens=list(stop_ids) or None
        )
        self._ms_per_token = grammar.ms_per_token
        self._meter = CostMeter(grammar.guarded, grammar.ms_per_token)

    def mask(self, size: int) -> NDArray[np.bool_]:
        """Return whether each token may come next. Raise if the grammar has become too slow."""
        if self._meter.is_spent():
            raise too_slow_error(self._ms_per_token)
        bitmask = xgrammar.allocate_token_bitmask(1, size)
        with self._meter.charging():
            self._matcher.fill_next_token_bitmask(bitmask)
        bits = np.unpackbits(bitmask.numpy().view(np.uint8), count=size, bitorder="little")
        return bits.view(np.bool_)

    def accept(self, token: int) -> bool:
        self._meter.earn()
        with self._meter.charging():
            return bool(self._matcher.accept_token(token))

    def restart_if_ended(self) -> None:
        if self._matcher.is_terminated():
            self._matcher.reset()
