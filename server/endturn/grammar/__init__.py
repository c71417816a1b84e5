"""Structured output: from a schema, a pattern or tools to the tokens that may come next."""
