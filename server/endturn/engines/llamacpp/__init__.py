"""GGUF models, run by a private `llama-server` that sees nothing but token ids."""
