"""Faster layers for float32 on a CPU, where a step is reading weights and calling operators."""
