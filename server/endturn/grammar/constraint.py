"""A constraint as a request states it, and the grammar that engines compile from it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

COMPILED_CACHE_MIB = 64
"""The size of the cache of compiled grammars, in each of an engine's two compilers."""


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a reply must look like."""

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    value: Any
    """By kind: a schema from `enforceable`, a pattern, strings, EBNF or Lark text, or a tag."""
    param: str
    """The request field to name in a refusal."""
    cache_scope: str = ""
    """The compiled grammar is reused only within this scope."""


@dataclass(frozen=True, slots=True)
class Grammar:
    """A constraint in xgrammar's EBNF, in two forms that keep special tokens out of wildcards."""

    guarded: str
    """The form to compile against the whole vocabulary."""
    plain: str | None
    """A quicker form, for a vocabulary without special tokens. None if the grammar names one."""
    ms_per_token: float = math.inf
    """The processor time that a token may cost on average, as `CostMeter` counts it."""


class UnenforceableError(Exception):
    """No grammar can enforce a constraint on this model. `Objections` decides what follows."""

    def __init__(self, param: str, reason: str) -> None:
        super().__init__(f"{param}: {reason}")
        self.param = param
        self.reason = reason
