"""The options that `serve` and `batch` act on themselves, and not through a server or a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from endturn.core.options import subject, values
from endturn.core.options.values import COUNT, COUNT_OR_ZERO, FILE, FOLDER, SWITCH, ValueType

_LEVELS = ("debug", "info", "warning", "error", "critical")

_command = subject("command")
_models = subject("models")
_server = subject("server", needs_api=True, engines=("vllm",), in_vllm=True)
_key = subject("access", needs_api=True, secret=True, reloads=True)
_log = subject("log", in_vllm=True)
_batch = subject("batch")


@dataclass(frozen=True, slots=True)
class ServeOptions:
    config: str | None = _command(None, FILE, "A YAML file whose keys are flags.", in_vllm=True)
    dry_run: bool = _command(False, SWITCH, "Check the settings, print them and exit.")
    also: Sequence[Any] = _models(
        (),
        ValueType("MODEL", values.model_entry, repeats=True),
        'Serve this model too: a name, or flags such as `{"model": "org/name", "dtype": "half"}`.',
    )
    default_host: str | None = subject("server")(
        None, ValueType("HOST"), "The default of `--host`, for a container image to set."
    )
    api_server_count: int | None = _server(
        None,
        COUNT_OR_ZERO,
        "The front-end processes that share the engine. Unset, one for each data-parallel rank.",
        aliases=("-asc",),
    )
    headless: bool = _server(False, SWITCH, "Run only the engine, for another machine's server.")
    api_key: Sequence[str] = _key(
        (),
        ValueType("KEY", nargs="+"),
        "Admit only callers that send one of these keys. Unset, `VLLM_API_KEY`.",
        in_vllm=True,
    )
    named_api_key: Sequence[tuple[str, str]] = _key(
        (),
        ValueType("NAME=KEY", nargs="+"),
        "A tenant's key. The tenant's data, caches and usage are kept under the name.",
    )
    log_level: str | None = _log(
        None,
        values.one_of(*_LEVELS, "notset", convert=str.lower),
        "The level of endturn's log and of vLLM's.",
    )
    uvicorn_log_level: str = _log(
        "info",
        values.one_of("trace", *_LEVELS, convert=str.lower),
        "The level of endturn's log alone, if `--log-level` is unset.",
    )
    disable_uvicorn_access_log: bool = _log(False, SWITCH, "Do not log successful requests.")
    disable_access_log_for_endpoints: str = _log(
        "", ValueType("PATH,..."), "Do not log successful requests for these paths."
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchOptions:
    input_file: str = _batch(
        "", FILE, "The requests: a file, a URL, or `-` for standard input.", aliases=("-i",)
    )
    output_file: str = _batch(
        "", FILE, "The results: a file, a URL to PUT to, or `-` to print them.", aliases=("-o",)
    )
    overwrite: bool = _batch(False, SWITCH, "Start afresh, whatever the output file holds.")
    output_tmp_dir: str | None = _batch(None, FOLDER, "Where to keep a URL's or a pipe's content.")
    max_inflight: int | None = _batch(
        None, COUNT, "The most lines at the engine at once. Unset, twice as many as it runs."
    )
    enable_metrics: bool = _batch(False, SWITCH, "Serve metrics on `--host` and `--port`.")
