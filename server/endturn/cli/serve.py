"""Serve a model over HTTP."""

import argparse
import logging
import os
import signal
import socket
import sys
from dataclasses import fields
from typing import Any

from endturn.api.settings import Limits, Settings
from endturn.cli.flags import add_serve_flags
from endturn.cli.logs import set_up_logging
from endturn.launch.options import ModelOptions

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.epilog = "Each flag is also a variable, such as ENDTURN_PORT, and a key in --config."
    add_serve_flags(parser)


def run(argv: list[str], parser_class: type[argparse.ArgumentParser]) -> int:
    parser = parser_class(prog="endturn serve", description=__doc__, allow_abbrev=False)
    add_arguments(parser)
    from endturn.cli.sources import gather_settings

    given = gather_settings(parser, argv, os.environ)
    quiet = given.get("disable_uvicorn_access_log")
    log_levels = given.get("log_level", "info").upper(), "WARNING" if quiet else "NOTSET"
    set_up_logging(*log_levels)
    options = ModelOptions(**_pick(given, ModelOptions))
    given |= {
        "model_names": tuple(given.get("served_model_name", [options.model])),
        "api_keys": tuple(given.get("api_key", ())),
        "allowed_origins": tuple(o for group in given.get("allowed_origins", ()) for o in group),
        "root_path": f"/{given.get('root_path', '').strip('/')}".rstrip("/"),
        "limits": Limits(**_pick(given, Limits)),
    }
    settings = Settings(**_pick(given, Settings))
    listener = _reserve(settings)  # Before the slow imports, so that a busy port shows at once.
    # As a container's first process, we would otherwise ignore it until the model has loaded.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from endturn.cli.running import Plan

    known_flags = list(parser._option_string_actions)
    return Plan(options, settings, known_flags, given.get("api_server_count"), log_levels).run(
        listener
    )


def _pick(given: dict[str, Any], kind: type) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _reserve(settings: Settings) -> socket.socket:
    from endturn.api.access import is_loopback
    from endturn.api.listening import reserve_port, tls_context

    tls_context(settings)
    listener = reserve_port(settings)
    if not settings.api_keys and not is_loopback(settings.host):
        log.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)
    return listener
