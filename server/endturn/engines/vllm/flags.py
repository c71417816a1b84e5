"""vLLM's own command-line flags, read by vLLM's own parser."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from endturn.errors import SetupError, did_you_mean


def parse_flags(
    flags: Sequence[str], settings: Mapping[str, Any], other_flags: Sequence[str]
) -> AsyncEngineArgs:
    """`settings` are those that endturn has parsed, and `other_flags` its own, to suggest."""
    parser = AsyncEngineArgs.add_cli_args(
        FlexibleArgumentParser(prog="endturn serve", allow_abbrev=False, exit_on_error=False)
    )
    parser.error = _refuse
    try:
        parsed = parser.parse_args(list(flags))
    except (argparse.ArgumentError, SetupError) as error:
        if not str(error).startswith("unrecognized arguments: "):
            raise SetupError(str(error)) from None
        flag = str(error).split()[2].partition("=")[0]
        if not flag.startswith("-"):
            raise SetupError(
                f"'{flag}' is out of place. MODEL comes right after 'serve'."
            ) from None
        known = [*other_flags, *parser._option_string_actions]
        raise SetupError(
            f"{flag} is not a flag of endturn or of vLLM's engine.{did_you_mean(flag, known)}"
        ) from None
    # The constructor acts on its values, such as the model's name, so none may come later.
    return AsyncEngineArgs.from_cli_args(argparse.Namespace(**vars(parsed) | dict(settings)))


def _refuse(message: str) -> None:
    raise SetupError(message)
