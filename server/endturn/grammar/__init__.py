"""Structured output: from a schema, a pattern or a list of tools to the tokens that may come next."""
