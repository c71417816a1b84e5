from tests.support.gguf import llamacpp_server, stale_gguf, tiny_gguf

__all__ = ["llamacpp_server", "stale_gguf", "tiny_gguf"]
