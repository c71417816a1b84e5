"""Structured output: every constraint becomes xgrammar's EBNF, which engines only apply."""

from endturn.generation.grammar.builder import GrammarBuilder
from endturn.generation.grammar.constraint import Constraint
from endturn.generation.grammar.schema import enforceable, read_schema

__all__ = ["Constraint", "GrammarBuilder", "enforceable", "read_schema"]
