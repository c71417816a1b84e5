"""A constraint in the forms that engines compile."""

import math
from dataclasses import dataclass

COMPILED_CACHE_MIB = 64
"""For each of an engine's two compilers."""


@dataclass(frozen=True, slots=True)
class Grammar:
    """Two texts in xgrammar's EBNF. Both keep special tokens out of strings and wildcards."""

    guarded: str
    """For the whole vocabulary."""
    plain: str | None
    """Quicker, for a vocabulary without special tokens. None if the grammar names one."""
    ms_per_token: float = math.inf
    """What following it may cost, as `grammar_cost` counts."""
