"""vLLM's async engine. No other package imports vllm."""
