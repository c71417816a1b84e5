"""Turn the declared options into argparse's flags.

No flag has a default in the parser, so that variables and a config can fill what is left out.
"""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from endturn.cli.config import vllm_flags
from endturn.cli.config.commands import ServeOptions
from endturn.core.options import Option, declared, flag_of, values
from endturn.http.settings import Limits, ServerSettings
from endturn.launch.options import ModelOptions

SERVE_OPTIONS = declared(ModelOptions, ServerSettings, Limits, ServeOptions)


class Switch(argparse.Action):
    """A flag with no value. As in vLLM, --no-enable-x and --disable-x both undo --enable-x."""

    def __init__(self, option_strings: Sequence[str], dest: str, **options: Any) -> None:
        [flag] = option_strings
        opposites = [f"--no-{flag[2:]}"]
        for one, other in ("--enable-", "--disable-"), ("--disable-", "--enable-"):
            opposites += [flag.replace(one, other)] if flag.startswith(one) else []
        super().__init__([flag, *opposites], dest, nargs=0, **options)

    def __call__(self, _: Any, namespace: Any, __: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


class SwitchOrUrl(argparse.Action):
    """A switch that may have a URL after it. Any other word after it is not its value."""

    def __init__(self, option_strings: Sequence[str], dest: str, **options: Any) -> None:
        [flag] = option_strings
        options["metavar"] = "URL"  # argparse adds the brackets.
        super().__init__([flag, f"--no-{flag[2:]}"], dest, **options)

    def __call__(self, _: Any, namespace: Any, url: Any, option_string: str | None = None) -> None:
        is_on = option_string == self.option_strings[0]
        if url is not None and not is_on:
            raise argparse.ArgumentError(self, f"{option_string} takes no value")
        setattr(namespace, self.dest, is_on if url is None else url)


class Extend(argparse.Action):
    """A flag whose values add to a list. Its `const` is the list's `ValueType`."""

    def __call__(self, _: Any, namespace: Any, parsed: Any, __: str | None = None) -> None:
        before = getattr(namespace, self.dest, [])
        setattr(
            namespace, self.dest, self.const.join([before, *(parsed if self.nargs else [parsed])])
        )


def add_serve_flags(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """Add our flags, and those of vLLM's front end, which get a warning or a refusal."""
    add_flags(parser, SERVE_OPTIONS, hidden=hidden)
    for flag in vllm_flags.SWITCHES:
        parser.add_argument(flag, action=Switch, help=argparse.SUPPRESS)
    for flag in vllm_flags.VALUES:
        kind = values.json_object if flag in vllm_flags.JSON_VALUES else str
        parser.add_argument(flag, type=kind, help=argparse.SUPPRESS)


def add_flags(
    parser: argparse.ArgumentParser, options: Mapping[str, Option], *, hidden: bool = False
) -> None:
    """Add a flag for each option, under the heading of its subject."""
    for title, members in by_subject(options).items():
        group = parser.add_argument_group(title)
        for name, option in members.items():
            kind, default = option.type, shown_default(option)
            how: dict[str, Any] = {"type": kind.parse, "nargs": kind.nargs, "metavar": kind.metavar}
            if kind is values.SWITCH:
                how = {"action": Switch}
            elif kind is values.SWITCH_OR_URL:
                how |= {"action": SwitchOrUrl}
            elif kind.is_list:
                how |= {"action": Extend, "const": kind}
            help = option.help.replace("`", "") + (default and f" (default: {default})")
            how["help"] = argparse.SUPPRESS if hidden else help
            group.add_argument(flag_of(name), *option.aliases, **how)


def by_subject(options: Mapping[str, Option]) -> dict[str, dict[str, Option]]:
    subjects: dict[str, dict[str, Option]] = {}
    for name, option in options.items():
        subjects.setdefault(option.subject, {})[name] = option
    return subjects


def shown_default(option: Option) -> str:
    """Write an option's default as it would be typed. It is empty if the option is unset or off."""
    default = option.default
    if isinstance(default, tuple):
        return " ".join(default)
    if type(default) is not int:
        return "on" if default is True else default or ""
    units = {"G": 2**30, "M": 2**20, "K": 2**10} if default > 2**16 else {}
    if option.type is values.DURATION:
        units = {"d": 86400, "h": 3600}
    for unit, size in units.items():
        if default % size == 0:
            return f"{default // size}{unit}"
    return str(default)


def vllm_spellings(parser: argparse.ArgumentParser) -> set[str]:
    """Return the flags of our parser that `vllm serve` has too."""
    spellings = {"--help", *vllm_flags.RULES}
    for name, option in SERVE_OPTIONS.items():
        spellings.update(option.aliases, [flag_of(name)] * (option.in_vllm or option.forwarded))
    actions = [parser._option_string_actions[flag] for flag in spellings]
    return spellings.union(*(action.option_strings for action in actions if action.nargs == 0))
