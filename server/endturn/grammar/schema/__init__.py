"""Reduce a caller's JSON Schema to the part that a grammar can enforce."""

from endturn.grammar.schema.narrowing import enforceable
from endturn.grammar.schema.reader import read_schema

__all__ = ["enforceable", "read_schema"]
