"""Run a file of requests in OpenAI's batch format, and resume it if it was stopped."""

import argparse
import logging
import os
from dataclasses import fields

from endturn.cli.config import values
from endturn.cli.config.flags import Switch, add_serve_flags, pick, suggesting_flags_of
from endturn.cli.process import LogSettings, set_up_logging
from endturn.core.errors import SetupError
from endturn.http.settings import Limits, ServerSettings
from endturn.launch.options import flag_of

log = logging.getLogger(__name__)

_OF_THE_SERVER = ("api_key", "named_api_key", "api_server_count", "headless")
_SETTINGS = ("on_unsupported", "stall_timeout", "host", "port")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.usage = "%(prog)s MODEL -i FILE -o FILE [options]"
    parser.epilog = "It also takes the flags of 'endturn serve' for models, engines and limits."
    add = parser.add_argument
    add("--input-file", "-i", metavar="FILE", help="the requests: a file, a URL, or - for stdin")
    add("--output-file", "-o", metavar="FILE", help="the results: a file, a URL to PUT to, or -")
    add("--overwrite", action=Switch, help="start afresh, whatever the output file holds")
    add("--output-tmp-dir", metavar="DIR", help="where a URL's or a pipe's content is kept")
    add("--max-inflight", type=values.size, metavar="N", help="lines at the engine at once")
    add("--enable-metrics", action=Switch, help="serve Prometheus metrics on --host and --port")
    add("--url", dest="host", help=argparse.SUPPRESS)  # vLLM's old name for it.
    own = len(parser._actions)
    add_serve_flags(parser)
    for action in parser._actions[own:]:
        action.help = argparse.SUPPRESS
    parser._action_groups[2:] = []


def run(argv: list[str], parser_class: type[argparse.ArgumentParser]) -> int:
    parser = parser_class(prog="endturn batch", description=__doc__, allow_abbrev=False)
    add_arguments(parser)
    with suggesting_flags_of(parser):
        return _run(parser, argv)


def _run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    from endturn.cli.config.models import model_options
    from endturn.cli.config.sources import gather_settings
    from endturn.cli.config.vllm_variables import default_stall_timeout

    given = gather_settings(parser, argv, os.environ)
    if not (given.get("input_file") and given.get("output_file")):
        raise SetupError("Name the requests with -i FILE, and the results with -o FILE.")
    if given.get("dry_run"):
        raise SetupError("--dry-run belongs to 'endturn serve'.")
    level = given.get("log_level", "info").replace("notset", "debug").upper()
    set_up_logging(LogSettings(level, "NOTSET" if level == "DEBUG" else "ERROR"))
    for warning in given["warnings"]:
        log.warning("%s", warning)
    unused = {*_OF_THE_SERVER, *(field.name for field in fields(ServerSettings))} - {*_SETTINGS}
    for name in sorted(unused & given.keys()):
        log.warning("%s has no effect: a batch serves no API.", flag_of(name))
    models = model_options(given)
    given.setdefault("stall_timeout", default_stall_timeout(models, os.environ))
    limits = Limits(**pick(given, Limits))
    settings = ServerSettings(limits=limits, **{k: given[k] for k in _SETTINGS if k in given})

    from endturn.cli.batch.runner import BatchRunner

    own = pick(given, BatchRunner)
    own.update(models=models, settings=settings)
    return BatchRunner(**own).run()
