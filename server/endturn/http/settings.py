"""The options of the HTTP server, each declared once. `core/options` explains a declaration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from endturn.core.options import subject, values
from endturn.core.options.values import COUNT, DURATION, FILE, FOLDER, SECONDS, SWITCH, ValueType
from endturn.core.store_url import StoreUrl

MIB = 2**20
KEEP_ALIVE_SECONDS = 10

_limit = subject("limits", reloads=True)
_server = subject("server", needs_api=True)
_store = subject("stored responses, files and batches", needs_api=True)
_insight = subject("traces and the log of prompts", in_vllm=True, reloads=True)
_access = subject("access", needs_api=True, in_vllm=True)


@dataclass(frozen=True, slots=True)
class Limits:
    """The bounds on what clients may send, which hold for every route and model."""

    max_concurrent_requests: int = _limit(
        2048, COUNT, "The most sequences that one process admits at once. More get a 429."
    )
    max_sequences_per_request: int = _limit(
        1024, COUNT, "The most sequences in one request: prompts times choices or beams."
    )
    max_inputs_per_request: int = _limit(
        2048, COUNT, "The most texts to embed or documents to score in one request."
    )
    max_body_bytes: int = _limit(32 * MIB, COUNT, "The largest request body.")
    max_body_bytes_in_flight: int = _limit(
        256 * MIB, COUNT, "The most bytes of request bodies that are read and prepared at once."
    )
    max_file_bytes: int = _limit(200 * MIB, COUNT, "The largest file sent to `/v1/files`.")
    max_json_depth: int = _limit(64, COUNT, "The deepest nesting in a body.")
    max_json_values: int = _limit(10**6, COUNT, "The most commas and opening brackets in a body.")
    max_messages: int = _limit(10_000, COUNT, "The most messages in one request.")
    max_stop_strings: int = _limit(64, COUNT, "The most stop strings in one request.")
    max_schema_bytes: int = _limit(MIB // 4, COUNT, "The largest schema, grammar or tool.")
    header_timeout: float = _limit(10, SECONDS, "The time that a client has to send its headers.")
    body_timeout: float = _limit(30, SECONDS, "Drop a body that stalls or trickles for this long.")
    write_timeout: float = _limit(30, SECONDS, "Drop a client that reads nothing for this long.")


@dataclass(frozen=True, slots=True)
class KeyLimits:
    """What one named key may use. None means no limit."""

    models: frozenset[str] | None = None
    max_concurrent_sequences: int | None = None
    tokens_per_minute: int | None = None


@dataclass(frozen=True, slots=True)
class ServerSettings:
    """The options that belong to the server and not to one of its models."""

    # A batch serves its metrics on this host and port.
    host: str = _server(
        "127.0.0.1", ValueType("HOST"), "The address to listen on.", in_vllm=True, needs_api=False
    )
    port: int = _server(
        8000,
        ValueType("PORT", values.whole_number(65535, "port")),
        "The port to listen on. 0 picks a free one.",
        in_vllm=True,
        needs_api=False,
    )
    uds: str | None = _server(
        None, ValueType("PATH"), "Listen on this Unix socket instead of a port.", in_vllm=True
    )
    root_path: str = _server(
        "", ValueType("PATH", values.url_prefix), "The API's prefix behind a proxy.", in_vllm=True
    )
    on_unsupported: Literal["auto", "error", "warn"] = _server(
        "auto",
        values.one_of("auto", "error", "warn"),
        "What to do with a request field that cannot take effect. `error` refuses it, `warn` names "
        "it in `X-Endturn-Ignored`, and `auto` refuses it only if it would change the answer.",
        needs_api=False,
        reloads=True,
    )
    max_stream_delay_ms: int = _server(
        50, ValueType("MS", values.milliseconds), "Under load, gather text this long for one write."
    )
    sse_keep_alive_interval: float | None = _server(
        None,
        ValueType("SECONDS", values.interval),
        f"The longest silence in a stream: {KEEP_ALIVE_SECONDS} if unset. 0 sends no keep-alives.",
        in_vllm=True,
    )
    enable_force_include_usage: bool = _server(
        False, SWITCH, "Put the usage in every event of a stream.", in_vllm=True
    )
    stall_timeout: float = _server(
        120,
        SECONDS,
        "Exit when a busy engine makes no progress for this long. On vLLM, the default is at least "
        "`VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS`, or 300 if that is unset.",
        needs_api=False,
        reloads=True,
    )
    max_loaded_models: int | None = _server(
        None,
        COUNT,
        "The most models with an `--idle-timeout` that are loaded at once. Unset, as many as fit.",
        needs_api=False,
        reloads=True,
    )
    load_timeout: float = _server(
        1800,
        SECONDS,
        "Give up on a model that takes this long to load on demand or at a reload, with its "
        "download. The server's start has no such limit.",
        needs_api=False,
        reloads=True,
    )
    shutdown_timeout: float = _server(
        25,
        ValueType("SECONDS", values.seconds),
        "The time that open requests get to finish after SIGTERM.",
        in_vllm=True,
        reloads=True,
    )

    store: bool | StoreUrl = _store(  # noqa: RUF009
        True,
        values.SWITCH_OR_URL,
        "Store responses, conversations, files and batches: on disk, or in the PostgreSQL database "
        "at this URL, which replicas can share.",
    )
    state_dir: str | None = _store(
        None, FOLDER, "Keep the store in this folder. Unset, it lasts until the server exits."
    )
    # A reload leaves these two alone, since a line lost from the file would then delete data.
    max_store_bytes: int = _store(
        1024 * MIB,
        COUNT,
        "The most bytes of responses. Past it, the oldest are deleted. Files, batches and "
        "conversations have a separate limit of the same size.",
    )
    max_store_age: float = _store(30 * 24 * 3600, DURATION, "Delete anything stored this long.")

    otlp_traces_endpoint: str | None = _insight(
        None,
        ValueType("URL"),
        "Send a span for each request to this OpenTelemetry collector.",
        secret=True,
        reloads=False,
    )
    enable_log_requests: bool = _insight(False, SWITCH, "Log each request's prompts.")
    enable_log_outputs: bool = _insight(False, SWITCH, "Log each answer.")
    enable_log_deltas: bool = _insight(
        True, SWITCH, "With `--enable-log-outputs`, also log each piece of a stream."
    )
    max_log_len: int | None = _insight(
        None, values.COUNT_OR_ZERO, "The most characters or token ids to log of a prompt or answer."
    )

    key_limits: Mapping[str, KeyLimits] | None = _access(
        None,
        values.JSON,
        "The `models`, `max-concurrent-sequences` and `tokens-per-minute` of named keys, such as "
        '`{"web": {"tokens-per-minute": "100k"}}`.',
        in_vllm=False,
        reloads=True,
    )
    share_caches: bool = _access(
        False,
        SWITCH,
        "Let keys reuse each other's cached prompts. One key can then confirm a guess at "
        "another's prompt.",
        in_vllm=False,
    )
    allowed_origins: tuple[str, ...] = _access(
        (), ValueType("ORIGIN", values.origins, "+"), "The origins that CORS allows."
    )
    allowed_methods: tuple[str, ...] = _access(
        ("GET", "POST", "DELETE"), ValueType("METHOD", values.names, "+"), "The methods for CORS."
    )
    allowed_headers: tuple[str, ...] = _access(
        ("*",), ValueType("HEADER", values.names, "+"), "The request headers for CORS."
    )
    allow_credentials: bool = _access(False, SWITCH, "Allow credentials in CORS requests.")
    ssl_certfile: str | None = _access(None, FILE, "Serve HTTPS with this certificate.")
    ssl_keyfile: str | None = _access(None, FILE, "The certificate's private key.")
    ssl_ca_certs: str | None = _access(None, FILE, "The authorities for clients' certificates.")
    ssl_cert_reqs: int = _access(
        0, values.one_of(0, 1, 2), "1 asks clients for a certificate, and 2 requires one."
    )
    ssl_ciphers: str | None = _access(None, ValueType("LIST"), "The ciphers, in OpenSSL's format.")
    enable_ssl_refresh: bool = _access(False, SWITCH, "Reload the TLS files when they change.")
    disable_fastapi_docs: bool = _access(False, SWITCH, "Do not serve `/docs` or `/openapi.json`.")

    limits: Limits = Limits()
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """Every key that admits a caller, from `--api-key` and `--named-api-key`."""
    named_api_keys: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The name and the key, for each of `api_keys` that has a name."""

    @property
    def store_location(self) -> str | StoreUrl | None:
        """The database or the folder that holds the store, if there is one."""
        if isinstance(self.store, StoreUrl):
            return self.store
        return self.state_dir if self.store else None
