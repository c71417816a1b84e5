# MERGED: A constraint in the forms that engines compile.

import math
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a reply must look like."""

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    value: Any
    """By kind: a schema from `enforceable`, a pattern, strings, EBNF or Lark text, or a tag."""
    param: str
    """The request field to name in a refusal."""
    cache_scope: str = ""
    """What is compiled for it is reused only within this scope."""


class UnenforceableError(Exception):
    """No grammar can hold this model to a constraint. `Objections` decides what follows."""

    def __init__(self, param: str, reason: str) -> None:
        super().__init__(f"{param}: {reason}")
        self.param = param
        self.reason = reason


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
