"""Serve a model over HTTP."""

import argparse
import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from endturn.cli.config.commands import ServeOptions
from endturn.cli.config.flags import add_serve_flags
from endturn.cli.process import LogSettings, exit_now, set_up_logging, unused_cache_mounts
from endturn.core.credentials import is_loopback
from endturn.core.errors import SetupError
from endturn.core.options import pick
from endturn.engines.lifetime import is_starting
from endturn.http.settings import Limits, ServerSettings
from endturn.http.trace_context import tracing_protocol

if TYPE_CHECKING:
    from endturn.cli.serve.reload import Config
    from endturn.cli.serve.runner import ServerRunner

log = logging.getLogger(__name__)

_LEVEL_NAMES = {"trace": "debug", "notset": "debug"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.epilog = (
        "vLLM's other engine flags, such as --tensor-parallel-size, pass through. "
        "Each flag is also a variable, such as ENDTURN_PORT, and a key in --config."
    )
    add_serve_flags(parser)


def run(gather: Callable[[], dict[str, Any]]) -> int:
    """`gather` reads the settings, now and at each reload."""
    given = gather()
    own = ServeOptions(**pick(given, ServeOptions))
    given["warnings"] += unused_cache_mounts(os.environ)
    if own.dry_run:
        from endturn.cli.serve.dry_run import report

        print(report(_runner(own, given), given))
        return 0

    set_up_logging(_log_settings(own))
    if own.log_level:  # As in `vllm serve`, this is the engine's level too.
        os.environ["VLLM_LOGGING_LEVEL"] = _log_settings(own).level
    for warning in given["warnings"]:
        log.warning("%s", warning)
    tracing_protocol(given.get("otlp_traces_endpoint"))  # A mistake shows before a model loads.
    # The address is reserved before the slow imports, so that a busy port shows at once.
    with (
        nullcontext() if _process_count(own) == 0 else _reserved(_settings(own, given)) as listener
    ):
        from endturn.cli.serve.reload import ConfigTracker

        tracker = ConfigTracker(lambda: _config(gather()), _config(given))
        code = _runner(own, given).run(listener, tracker)
    return exit_now(code) if code or is_starting() else 0


def _config(given: Mapping[str, Any]) -> "Config":
    from endturn.cli.serve.reload import Config

    own = ServeOptions(**pick(given, ServeOptions))
    runner = _runner(own, given)
    return Config(given, own, runner.settings, runner.models, bool(runner.vllm_only_flag))


def _runner(own: ServeOptions, given: Mapping[str, Any]) -> "ServerRunner":
    from endturn.cli.config.models import model_options
    from endturn.cli.config.vllm_variables import default_stall_timeout
    from endturn.cli.serve.runner import ServerRunner
    from endturn.http.auth import Access

    models = model_options(given)
    settings = _settings(own, {"stall_timeout": default_stall_timeout(models, os.environ), **given})
    has_scopes = any(owner.cache_scope for owner in Access(settings).owners.values())
    expects_tenants = bool(own.config and settings.named_api_keys and not settings.share_caches)
    models = tuple(replace(each, separates_caches=has_scopes or expects_tenants) for each in models)
    return ServerRunner(models, settings, _process_count(own), _log_settings(own))


def _process_count(own: ServeOptions) -> int | None:
    if own.headless and own.api_server_count:
        raise SetupError("--headless runs no front end, so --api-server-count does not apply.")
    return 0 if own.headless else own.api_server_count


def _settings(own: ServeOptions, given: Mapping[str, Any]) -> ServerSettings:
    chosen = pick(given, ServerSettings)
    if own.default_host is not None:
        chosen.setdefault("host", own.default_host)
    if chosen.get("state_dir") and chosen.get("store") is False:
        raise SetupError("--no-store keeps nothing, so --state-dir does not apply.")
    if chosen.get("state_dir") and not isinstance(chosen.get("store", True), bool):
        raise SetupError(
            "--store URL keeps everything in that database, so --state-dir does not apply. "
            "To move a folder's store there, run 'endturn copy-store DIR URL'."
        )
    named = tuple(dict.fromkeys(own.named_api_key))
    keys = (*own.api_key, *(key for _, key in named))
    limits = Limits(**pick(given, Limits))
    return ServerSettings(**chosen, limits=limits, api_keys=keys, named_api_keys=named)


def _log_settings(own: ServeOptions) -> LogSettings:
    level = own.log_level or own.uvicorn_log_level
    return LogSettings(
        _LEVEL_NAMES.get(level, level).upper(),
        "WARNING" if own.disable_uvicorn_access_log else "NOTSET",
        tuple(filter(None, map(str.strip, own.disable_access_log_for_endpoints.split(",")))),
    )


@contextmanager
def _reserved(settings: ServerSettings) -> Iterator[socket.socket]:
    """Hold the server's address for the block, and remove a Unix socket however the block ends."""
    from endturn.http.transport.listening import release_address, reserve_address, tls_context

    tls_context(settings)
    listener = reserve_address(settings)
    if not (settings.api_keys or settings.uds or is_loopback(settings.host)):
        log.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)
    try:
        yield listener
    finally:
        release_address(settings)
