"""Serve a model over HTTP."""

import argparse
import logging
import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from endturn.cli.config.flags import add_serve_flags, pick, suggesting_flags_of
from endturn.cli.process import LogSettings, set_up_logging
from endturn.core.errors import SetupError
from endturn.http.settings import Limits, ServerSettings

if TYPE_CHECKING:
    from endturn.cli.serve.runner import ServerRunner

log = logging.getLogger(__name__)

_LEVEL_NAMES = {"trace": "debug", "notset": "debug"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.epilog = "Each flag is also a variable, such as ENDTURN_PORT, and a key in --config."
    add_serve_flags(parser)


def run(argv: list[str], parser_class: type[argparse.ArgumentParser]) -> int:
    parser = parser_class(prog="endturn serve", description=__doc__, allow_abbrev=False)
    add_arguments(parser)
    with suggesting_flags_of(parser):
        return _serve(parser, argv)


def _serve(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    from endturn.cli.config.sources import gather_settings
    from endturn.cli.process import unused_cache_mounts

    given = gather_settings(parser, argv, os.environ)
    given["warnings"] += unused_cache_mounts(os.environ)
    if given.get("dry_run"):
        from endturn.cli.serve.dry_run import report

        print(report(_runner(given), given))
        return 0

    set_up_logging(_log_settings(given))
    if "log_level" in given:  # As in `vllm serve`, it is the engine's level too.
        os.environ["VLLM_LOGGING_LEVEL"] = _log_settings(given).level
    for warning in given["warnings"]:
        log.warning("%s", warning)
    # Before the slow imports, so that a busy port shows at once.
    listener = None if _is_headless(given) else _reserve(_settings(given))
    return _runner(given).run(listener)


def _runner(given: Mapping[str, Any]) -> "ServerRunner":
    from endturn.cli.config.models import model_options
    from endturn.cli.config.vllm_variables import default_stall_timeout
    from endturn.cli.serve.runner import ServerRunner
    from endturn.http.auth import Access

    models = model_options(given)
    settings = _settings({"stall_timeout": default_stall_timeout(models, os.environ), **given})
    has_scopes = any(owner.cache_scope for owner in Access(settings).owners.values())
    return ServerRunner(
        tuple(replace(options, separates_caches=has_scopes) for options in models),
        settings,
        0 if _is_headless(given) else given.get("api_server_count"),
        _log_settings(given),
    )


def _is_headless(given: Mapping[str, Any]) -> bool:
    if given.get("headless") and given.get("api_server_count"):
        raise SetupError("--headless runs no front end, so --api-server-count does not apply.")
    return bool(given.get("headless")) or given.get("api_server_count") == 0


def _settings(given: Mapping[str, Any]) -> ServerSettings:
    chosen = pick(given, ServerSettings)
    if "default_host" in given:
        chosen.setdefault("host", given["default_host"])
    for name in chosen.keys() & {"allowed_origins", "allowed_methods", "allowed_headers"}:
        chosen[name] = tuple(item for group in chosen[name] for item in group)
    named = tuple(dict.fromkeys(given.get("named_api_key", ())))
    if chosen.get("state_dir") and chosen.get("store") is False:
        raise SetupError("--no-store keeps nothing, so --state-dir does not apply.")
    chosen |= {
        "api_keys": (*given.get("api_key", ()), *(key for _, key in named)),
        "named_api_keys": named,
        "root_path": f"/{given.get('root_path', '').strip('/')}".rstrip("/"),
        "limits": Limits(**pick(given, Limits)),
    }
    return ServerSettings(**chosen)


def _log_settings(given: Mapping[str, Any]) -> LogSettings:
    level = given.get("log_level") or given.get("uvicorn_log_level", "info")
    paths = given.get("disable_access_log_for_endpoints", "").split(",")
    return LogSettings(
        _LEVEL_NAMES.get(level, level).upper(),
        "WARNING" if given.get("disable_uvicorn_access_log") else "NOTSET",
        tuple(filter(None, map(str.strip, paths))),
    )


def _reserve(settings: ServerSettings) -> socket.socket:
    from endturn.http.auth import is_loopback
    from endturn.http.transport.listening import reserve_address, tls_context

    tls_context(settings)
    listener = reserve_address(settings)
    if not (settings.api_keys or settings.uds or is_loopback(settings.host)):
        log.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)
    return listener
