"""Which model to run, and how. The names are those of the command's flags."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from endturn.core.credentials import read_secret
from endturn.core.errors import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = ("auto", "vllm", "transformers", "llamacpp", "remote", "anthropic")
LORA_OPTIONS = ("lora_modules", "runtime_lora_dir", "max_runtime_loras")


@dataclass(frozen=True, slots=True)
class ModelOptions:
    model: str = DEFAULT_MODEL
    engine: str = "auto"
    served_model_name: Sequence[str] = ()

    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    tokenizer_mode: str = "auto"
    trust_remote_code: bool = False
    download_dir: str | None = None
    hf_token: str | None = field(default=None, repr=False)

    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_stop_token: Sequence[str] = ()
    remove_stop_token: Sequence[str] = ()
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    reasoning_parser_plugin: str | None = None
    generation_config: str = "auto"
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    grammar_timeout: float = 10
    max_grammar_ms_per_token: int | None = None
    max_tool_grammar_bytes: int = 4 * 2**20
    max_logprobs_per_request: int = 2**22
    token_cache_bytes: int = 128 * 2**20
    image_cache_bytes: int = 256 * 2**20

    truncate_prompt_tokens: int | None = None
    matryoshka: bool = False
    max_audio_seconds: float = 3600

    allowed_media_domains: Sequence[str] = ()
    trust_request_mm_kwargs: bool = False
    max_images: int = 32
    max_image_bytes: int = 20 * 2**20
    max_image_pixels: int = 64 * 2**20
    lora_modules: Sequence[tuple[str, str]] = ()
    runtime_lora_dir: str | None = None
    max_runtime_loras: int = 256

    devices: Sequence[int] = ()
    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    kv_cache_memory_bytes: int | None = None
    llama_server: str | None = None
    base_url: str | None = field(default=None, repr=False)
    upstream: str = "openai"
    upstream_key_env: str | None = None
    upstream_timeout: float = 120
    upstream_retries: int = 2
    engine_flags: Sequence[str] = ()
    """vLLM's own flags, as typed."""
    group_member: Any = None
    """Set by the server, in a front-end process that shares its engine with others."""
    separates_caches: bool = False
    """Set by a server whose keys must not share cached work."""

    def __post_init__(self) -> None:
        if isinstance(self.hf_token, str):  # A blank token is none, as the Hub takes it.
            token = self.hf_token.strip() and read_secret(self.hf_token, os.environ, "--hf-token")
            object.__setattr__(self, "hf_token", token or None)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Stop the start if any of these options is set."""
        unset = ModelOptions()
        for name in sorted(names):
            value, default = getattr(self, name), getattr(unset, name)
            if value != default and (value or default):  # An empty list is as unset as ().
                raise SetupError(f"{flag_of(name)} {reason}")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@contextmanager
def about_model(name: str | None) -> Iterator[None]:
    """Have a failure of the start say which of several models it belongs to."""
    try:
        yield
    except SetupError as error:
        error.model = error.model or name
        raise
