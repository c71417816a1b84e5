"""From flags to vLLM's processes."""
