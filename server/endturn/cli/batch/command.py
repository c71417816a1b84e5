"""Run a file of requests in OpenAI's batch format, and resume it if it was stopped."""

import argparse
import logging
import os
from typing import Any

from endturn.cli.config.commands import BatchOptions
from endturn.cli.config.flags import SERVE_OPTIONS, add_flags, add_serve_flags
from endturn.cli.process import LogSettings, set_up_logging
from endturn.core.errors import SetupError
from endturn.core.options import declared, flag_of, pick
from endturn.http.settings import Limits, ServerSettings
from endturn.http.trace_context import tracing_protocol

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.usage = "%(prog)s MODEL -i FILE -o FILE [options]"
    parser.epilog = "It also takes the flags of 'endturn serve' for models, engines and limits."
    add_flags(parser, declared(BatchOptions))
    parser.add_argument("--url", dest="host", help=argparse.SUPPRESS)  # vLLM's old name for --host.
    add_serve_flags(parser, hidden=True)


def run(given: dict[str, Any]) -> int:
    from endturn.cli.config.models import model_options
    from endturn.cli.config.vllm_variables import default_stall_timeout

    if not (given.get("input_file") and given.get("output_file")):
        raise SetupError("Name the requests with -i FILE, and the results with -o FILE.")
    if given.get("dry_run"):
        raise SetupError("--dry-run belongs to 'endturn serve'.")
    level = given.get("log_level", "info").replace("notset", "debug").upper()
    set_up_logging(LogSettings(level, "NOTSET" if level == "DEBUG" else "ERROR"))
    for warning in given["warnings"]:
        log.warning("%s", warning)
    for name in sorted(given.keys() & SERVE_OPTIONS.keys()):
        if SERVE_OPTIONS[name].needs_api:
            log.warning("%s has no effect: a batch serves no API.", flag_of(name))
            del given[name]
    tracing_protocol(given.get("otlp_traces_endpoint"))  # A mistake shows before a model loads.
    models = model_options(given)
    given.setdefault("stall_timeout", default_stall_timeout(models, os.environ))
    settings = ServerSettings(**pick(given, ServerSettings), limits=Limits(**pick(given, Limits)))

    from endturn.cli.batch.runner import BatchRunner

    return BatchRunner(models, settings, **pick(given, BatchOptions)).run()
