"""Structured output: from a schema, a pattern or tools to the tokens that may come next.

`schema` and `tool_calls` turn a request into a `Constraint`. `builder` has a separate process
(`worker`) convert that to a `Grammar` and try it out. An engine then compiles the grammar
(`compiler`) and asks for a mask at each token (`matcher`). The other modules serve the worker.
"""
