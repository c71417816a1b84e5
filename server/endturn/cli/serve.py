"""Serve a model over HTTP."""

import argparse
import logging
import os
import sys
from dataclasses import fields
from typing import Any

from endturn.api.settings import Limits, Settings
from endturn.cli.flags import add_serve_flags
from endturn.errors import SetupError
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
    logging.getLogger("endturn").setLevel(given.get("log_level", "info").upper())
    if given.get("disable_uvicorn_access_log"):
        logging.getLogger("endturn.requests").setLevel(logging.WARNING)
    options = ModelOptions(**_pick(given, ModelOptions))
    given |= {
        "model_names": tuple(given.get("served_model_name", [options.model])),
        "api_keys": tuple(given.get("api_key", ())),
        "allowed_origins": tuple(o for group in given.get("allowed_origins", ()) for o in group),
        "root_path": f"/{given.get('root_path', '').strip('/')}".rstrip("/"),
        "limits": Limits(**_pick(given, Limits)),
    }
    settings = Settings(**_pick(given, Settings))
    return _serve(options, settings, list(parser._option_string_actions))


def _pick(given: dict[str, Any], kind: type) -> dict[str, Any]:
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _serve(options: ModelOptions, settings: Settings, known_flags: list[str]) -> int:
    from endturn.api.listening import base_url, listen, tls_context

    tls = tls_context(settings)
    listener = listen(settings)

    import uvloop

    from endturn.api import lifecycle
    from endturn.api.access import is_loopback
    from endturn.api.service import Service
    from endturn.cli.summary import describe_server
    from endturn.launch.backend import open_backend
    from endturn.launch.reaper import reaping

    if not settings.api_keys and not is_loopback(settings.host):
        log.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)

    async def main() -> int:
        backend = await open_backend(options, known_flags)
        if clash := set(backend.adapters).intersection(settings.model_names):
            raise SetupError(f"--lora-modules: '{clash.pop()}' is already the model's name.")
        summary = describe_server(backend, settings, base_url(settings, listener))
        code = await lifecycle.serve(
            Service(backend, settings), listener, tls, lambda: print(summary, flush=True)
        )
        if code == 0:  # A failed engine may never answer a polite request to close.
            await backend.aclose()
        return code

    with reaping():
        # Unlike asyncio.run, this lets Ctrl-C interrupt the blocking load of a model.
        code = uvloop.new_event_loop().run_until_complete(main())
    if code:
        sys.stderr.flush()
        os._exit(code)  # Exit handlers would wait for the failed engine's threads.
    return code
