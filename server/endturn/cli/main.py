"""The entry point. Commands import what is heavy only when they run, so `--help` is instant."""

import argparse
import os
import re
import signal
import sys
from functools import partial
from typing import NoReturn

from endturn import __version__
from endturn.cli import bench, check, copy_store, inspect
from endturn.cli.batch import command as batch
from endturn.cli.process import LogSettings, collect_rarely, set_up_logging
from endturn.cli.serve import command as serve
from endturn.cli.serve.hangups import hold_hangups
from endturn.core.errors import SetupError, UnknownFlagError

COMMANDS = {
    "serve": serve,
    "batch": batch,
    "inspect": inspect,
    "check": check,
    "bench": bench,
    "copy-store": copy_store,
}


class Parser(argparse.ArgumentParser):
    """Raises a `SetupError` where argparse would print the whole usage and exit."""

    def error(self, message: str) -> NoReturn:
        # argparse quotes the words that it did not expect, and a URL may hold a password.
        message = re.sub(r"(unrecognized arguments: ).*(:.*@|password=).*", r"\1<hidden>", message)
        raise SetupError(f"{message}. See '{self.prog} --help'.")


def build_parser() -> Parser:
    parser = Parser(prog="endturn", description="An OpenAI-compatible inference server.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
    return parser


def run_with_settings(name: str, argv: list[str]) -> int:
    """Run `serve` or `batch`, which also read variables and a config, and pass on unknown flags."""
    from endturn.cli.config.sources import gather_settings

    command = COMMANDS[name]
    parser = Parser(prog=f"endturn {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    gather = partial(gather_settings, parser, argv, dict(os.environ))
    try:
        return serve.run(gather) if command is serve else batch.run(gather())
    except UnknownFlagError as error:
        error.known += parser._option_string_actions  # An engine can suggest only its own flags.
        raise


def main() -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # We tokenize one text at a time, so a pool of threads only adds the cost of waking them.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    collect_rarely()
    set_up_logging(LogSettings())
    # As in vLLM, --max_model_len is --max-model-len.
    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), a) for a in sys.argv[1:]]
    try:
        if argv[:1] == ["serve"]:
            # Without a handler, a container's first process would ignore SIGTERM while it loads.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            hold_hangups()
            return run_with_settings("serve", argv[1:])
        if argv[:1] in (["batch"], ["run-batch"]):
            return run_with_settings("batch", argv[1:])
        args = build_parser().parse_args(argv)
        return int(COMMANDS[args.command].run(args))
    except SetupError as error:
        print(f"endturn: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
