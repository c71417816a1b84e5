"""vLLM's tokenizers, renderers and parsers, which any local engine can use."""
