"""vLLM's own command-line flags, read by vLLM's own parser."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from endturn.errors import SetupError, UnknownFlagError


def flag_nargs() -> dict[str, int | str | None]:
    """How many values each of the engine's flags takes, in argparse's terms."""
    return {flag: action.nargs for flag, action in _parser()._option_string_actions.items()}


def parse_flags(flags: Sequence[str], settings: Mapping[str, Any]) -> AsyncEngineArgs:
    """`settings` are those that endturn has parsed."""
    # The constructor acts on its values, such as the model's name, so none may come later.
    values = read_flags(flags) | dict(settings)
    return AsyncEngineArgs.from_cli_args(argparse.Namespace(**values))


def read_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Unlike `AsyncEngineArgs` itself, this needs no GPU and never looks for the model."""
    parser = _parser()
    known = parser._option_string_actions

    def is_off_already(flag: str) -> bool:
        # What a config file's `false` becomes, for a switch that has no negative form.
        switch = known.get(flag.replace("--no-", "--", 1))
        return flag not in known and switch is not None and switch.nargs == 0

    try:
        parsed = parser.parse_args([flag for flag in flags if not is_off_already(flag)])
    except IndexError:  # vLLM reaches past the end for the value of a dotted key.
        raise SetupError(f"{flags[-1]} needs a value.") from None
    except (argparse.ArgumentError, SetupError) as error:
        if not str(error).startswith("unrecognized arguments: "):
            raise SetupError(str(error)) from None
        flag = str(error).split()[2].partition("=")[0]
        if not flag.startswith("-"):
            raise SetupError(f"'{flag}' belongs to no flag, and the model is named.") from None
        raise UnknownFlagError(flag, " or of vLLM's engine", known) from None
    if parsed.data_parallel_multi_port_external_lb:
        raise SetupError(
            "--data-parallel-multi-port-external-lb: endturn listens on one port. "
            "Start a server for each rank, with --data-parallel-rank."
        )
    if parsed.structured_outputs_config.backend not in ("auto", "xgrammar"):
        raise SetupError("--structured-outputs-config: endturn supports only the xgrammar backend.")
    return dict(vars(parsed))


def import_reasoning_parser(path: str) -> None:
    """What --reasoning-parser-plugin does in vLLM's front end."""
    ReasoningParserManager.import_reasoning_parser(path)


def _parser() -> Any:
    parser = FlexibleArgumentParser(prog="endturn serve", exit_on_error=False)
    parser.error = _refuse
    # Where vLLM finds no device, it cannot so much as work out its flags' defaults.
    device = current_platform.device_type
    current_platform.device_type = device or "cpu"
    try:
        return AsyncEngineArgs.add_cli_args(parser)
    finally:
        current_platform.device_type = device


def _refuse(message: str) -> None:
    raise SetupError(message)
