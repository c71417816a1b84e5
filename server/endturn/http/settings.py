"""What an operator can set on the HTTP server. The defaults here are the documented ones."""

from dataclasses import dataclass, field
from typing import Literal

MIB = 2**20
KEEP_ALIVE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Limits:
    max_body_bytes: int = 32 * MIB
    max_body_bytes_in_flight: int = 256 * MIB
    max_file_bytes: int = 200 * MIB
    max_json_depth: int = 64
    max_json_values: int = 1_000_000
    max_messages: int = 10_000
    max_sequences_per_request: int = 1024
    max_inputs_per_request: int = 2048
    max_stop_strings: int = 64
    max_schema_bytes: int = MIB // 4
    max_concurrent_requests: int = 2048
    header_timeout: float = 10
    body_timeout: float = 30
    write_timeout: float = 30


@dataclass(frozen=True, slots=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    uds: str | None = None
    root_path: str = ""
    on_unsupported: Literal["auto", "error", "warn"] = "auto"
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    named_api_keys: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The name and the key, of those in `api_keys` that have a name."""
    share_caches: bool = False
    """Whether one key's prompt may be served from the cached work of another's."""
    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("GET", "POST", "DELETE")
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False
    disable_fastapi_docs: bool = False
    enable_force_include_usage: bool = False
    stall_timeout: float = 120
    shutdown_timeout: float = 25
    max_stream_delay_ms: int = 50
    sse_keep_alive_interval: float | None = None
    """Unset, it is `KEEP_ALIVE_SECONDS`."""
    store: bool = True
    state_dir: str | None = None
    max_store_bytes: int = 1024 * MIB
    max_store_age: float = 30 * 24 * 3600
    limits: Limits = Limits()
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    enable_ssl_refresh: bool = False
