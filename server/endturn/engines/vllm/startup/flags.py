"""vLLM's own command-line flags, read by vLLM's own parser."""

import argparse
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from endturn.core.errors import SetupError, UnknownFlagError, first_line
from endturn.engines.handlers import DEV_MODE
from endturn.engines.vllm import private

log = logging.getLogger(__name__)

# These engine flags rely on vLLM's own front end. Here they would change answers or prevent any.
REFUSED = {
    "--default-mm-loras": "images would run without their adapter. Remove it, serve the adapter "
    "with --lora-modules, and name it as the request's model.",
    "--checkpoint-prepare-on-startup": "the engine would wait for /checkpoint/restore, which is "
    "not served. Remove it.",
    "--return-sampling-mask": "replies have no such mask, and vLLM allows no logits processor "
    "beside it. Remove it.",
    "--skip-tokenizer-init": "the engine needs the tokenizer for grammars and to end a sequence. "
    "Remove it. A prompt can be token ids without it.",
}
# These flags only prepare the engine for a request field that endturn lacks.
UNUSABLE = {
    "--enable-prompt-embeds": "a request cannot contain embeddings.",
    "--enable-mm-embeds": "a request cannot contain embeddings.",
    "--enable-trace-replay": "a request cannot contain tokens to replay.",
    "--enable-return-routed-experts": "replies do not list experts.",
}
_FOR_DEV_MODE = dict.fromkeys(
    ("--enable-sleep-mode", "--weight-transfer-config"), f"its routes also need {DEV_MODE}."
)


def flag_nargs() -> dict[str, int | str | None]:
    """Return how many values each of the engine's flags takes, as argparse's `nargs`."""
    return {flag: action.nargs for flag, action in _parser()._option_string_actions.items()}


def parse_flags(
    flags: Sequence[str], settings: Mapping[str, Any], *, unloads: bool = False
) -> AsyncEngineArgs:
    """Build the engine's arguments from its flags and the `settings` that endturn parsed.

    `unloads` says that the model has an idle timeout, which gives sleep mode a use.
    """
    # The constructor acts on values such as the model's name, so all must be merged first.
    values = read_flags(flags) | dict(settings)
    for warning in _unusable(values, unloads):
        log.warning("%s", warning)
    with naming_refusals(values):
        return AsyncEngineArgs.from_cli_args(argparse.Namespace(**values))


def check_flags(
    flags: Sequence[str], settings: Mapping[str, Any], *, is_headless: bool, unloads: bool = False
) -> list[str]:
    """Make each of vLLM's checks that needs no model or GPU, and return the warnings."""
    values = read_flags(flags) | dict(settings)
    warnings = _unusable(values, unloads)
    unchecked = "the checks that follow vLLM's parser were not run"
    if checks := private.load("config_checks", unchecked):
        with naming_refusals(values):
            checks.run(values, is_headless=is_headless)
        return warnings
    return [*warnings, f"On this release of vLLM, {unchecked}."]


@contextmanager
def naming_refusals(names: Collection[str]) -> Iterator[None]:
    """Turn vLLM's refusal of a setting into a `SetupError`. `names` are those of its arguments."""
    try:
        yield
    except ValidationError as error:
        raise SetupError(f"vLLM refused its settings: {_describe(error, names)}") from None
    except (ValueError, RuntimeError, OSError, AssertionError) as error:
        raise SetupError(f"vLLM refused its settings: {first_line(error)}") from None


def read_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Parse and check the flags. Unlike `AsyncEngineArgs`, this needs no GPU and no model."""
    parser = _parser()
    known = parser._option_string_actions

    def is_off_already(flag: str) -> bool:
        # A config file's `false` becomes --no-FLAG, even for a switch that has no negative form.
        switch = known.get(flag.replace("--no-", "--", 1))
        return flag not in known and switch is not None and switch.nargs == 0

    try:
        parsed = parser.parse_args([flag for flag in flags if not is_off_already(flag)])
    except IndexError:  # vLLM reads past the last argument if a dotted key has no value.
        raise SetupError(f"{flags[-1]} needs a value.") from None
    except (argparse.ArgumentError, SetupError) as error:
        if not str(error).startswith("unrecognized arguments: "):
            raise SetupError(str(error)) from None
        flag = str(error).split()[2].partition("=")[0]
        if not flag.startswith("-"):
            reason = f"'{flag}' belongs to no flag, and the model is already named. Remove it."
            raise SetupError(reason) from None
        raise UnknownFlagError(flag, " or of vLLM's engine", known) from None
    for flag, reason in REFUSED.items():
        if getattr(parsed, _name(flag), None):
            raise SetupError(f"{flag} cannot be honoured: {reason}")
    if parsed.data_parallel_multi_port_external_lb:
        raise SetupError(
            "--data-parallel-multi-port-external-lb: endturn listens on one port. "
            "Start a server for each rank, with --data-parallel-rank."
        )
    if parsed.structured_outputs_config.backend not in ("auto", "xgrammar"):
        reason = "endturn supports only the xgrammar backend. Remove 'backend'."
        raise SetupError(f"--structured-outputs-config: {reason}")
    return dict(vars(parsed))


def import_reasoning_parser(path: str) -> None:
    """Import a --reasoning-parser-plugin, as vLLM's own front end does."""
    ReasoningParserManager.import_reasoning_parser(path)


def _unusable(values: Mapping[str, Any], unloads: bool) -> list[str]:
    default = _parser().get_default
    unusable = UNUSABLE if envs.VLLM_SERVER_DEV_MODE else UNUSABLE | _FOR_DEV_MODE
    if unloads:
        unusable = {flag: why for flag, why in unusable.items() if flag != "--enable-sleep-mode"}
    return [
        f"{flag} reaches the engine, but nothing can use it: {reason}"
        for flag, reason in unusable.items()
        if values.get(_name(flag)) not in (None, False, default(_name(flag)))
    ]


def _describe(error: ValidationError, names: Collection[str]) -> str:
    """Describe the first problem, starting with the flag of the config's field if it has one."""
    problem = error.errors()[0]
    reason = first_line(ValueError(problem["msg"].removeprefix("Value error, ")))
    if not problem["loc"]:
        return reason
    field = str(problem["loc"][0])
    if type(problem["input"]) in (int, float):  # A string is not shown, as it could be a secret.
        reason += f" (got {problem['input']})"
    if error.title == "SpeculativeConfig":  # Many of its keys are named like flags.
        return f"--speculative-config.{field}: {reason}"
    # A flag may add a word to its field's name, as --kv-cache-dtype does to cache_dtype.
    found = [field] if field in names else [n for n in names if n.partition("_")[2] == field]
    flags = " or ".join(f"--{name.replace('_', '-')}" for name in found)
    return f"{flags or field}: {reason}"


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _parser() -> Any:
    parser = FlexibleArgumentParser(prog="endturn serve", exit_on_error=False)
    parser.error = _refuse
    # Without a device type, vLLM cannot compute its flags' defaults.
    device = current_platform.device_type
    current_platform.device_type = device or "cpu"
    try:
        return AsyncEngineArgs.add_cli_args(parser)
    finally:
        current_platform.device_type = device


def _refuse(message: str) -> None:
    raise SetupError(message)
