"""Reads vLLM's flags, checks the model against them, and starts vLLM's processes."""
