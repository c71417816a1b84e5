"""Reduce a caller's JSON Schema to the part that a grammar can enforce."""
