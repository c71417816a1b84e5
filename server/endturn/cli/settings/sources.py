"""Settings from flags, `ENDTURN_*` variables and a YAML file, in that order of precedence.

The variables and the file are rewritten as flags, so one parser checks all three. vLLM's own
variables fill what is left.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from endturn.cli.settings.spelling import full_name, sort_words, with_dashes
from endturn.cli.settings.vllm_flags import RULES
from endturn.cli.settings.vllm_variables import from_vllm_variables
from endturn.errors import SetupError, did_you_mean
from endturn.variables import expanded

_PREFIX = "ENDTURN_"
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def gather_settings(
    parser: argparse.ArgumentParser, argv: list[str], environ: Mapping[str, str]
) -> dict[str, Any]:
    """The settings that were given, by name.

    `engine_flags` holds those that we do not know, and `warnings` those that have no effect.
    """
    command = sort_words(parser, argv)
    given, passed_on = vars(parser.parse_args(command.ours)), command.engine
    settings = _from_environment(parser, environ) | given
    if "config" in settings:
        from_file = _from_file(parser, Path(settings["config"]).expanduser(), environ)
        # vLLM's parser also lets the last of two equal flags win.
        passed_on = [*from_file["engine_flags"], *passed_on]
        settings = from_file | settings
    if command.key_is_like_a_model and "model" not in given:
        raise SetupError(
            "The last value of --api-key looks like a model. Put MODEL right after 'serve', "
            "or if it is a key, write --api-key=KEY."
        )
    if command.may_hold_model and "model" not in settings:
        raise SetupError(
            f"No model is named, and {command.may_hold_model} may have taken it for a value. "
            "Put MODEL right after 'serve'."
        )
    settings |= from_vllm_variables(environ, settings)
    for flag, rule in RULES.items():
        if (name := parser._option_string_actions[flag].dest) in settings:
            value = settings.pop(name)
            settings["warnings"] += rule.apply(
                f"--no-{flag[2:]}" if value is False else flag, value
            )
    return settings | {"engine_flags": passed_on}


def _parse(parser: argparse.ArgumentParser, argv: list[str], *, where: str) -> dict[str, Any]:
    try:
        return vars(parser.parse_args(sort_words(parser, argv).ours))
    except SetupError as error:
        raise SetupError(f"{where}: {str(error).split(': ', 1)[-1]}") from None


def _from_environment(
    parser: argparse.ArgumentParser, environ: Mapping[str, str]
) -> dict[str, Any]:
    names = {
        _PREFIX + flag[2:].upper().replace("-", "_"): flag
        for flag in parser._option_string_actions
        if flag.startswith("--") and flag != "--help"
    }
    settings: dict[str, Any] = {}
    for name, text in environ.items():
        # Kubernetes sets variables like these for any Service that is called endturn.
        is_service_link = text.startswith("tcp://") or "_SERVICE_" in name or "_PORT_" in name
        if not name.startswith(_PREFIX) or is_service_link:
            continue
        if name not in names:
            # A misspelt ENDTURN_API_KEY must not leave the server open.
            raise SetupError(f"{name} is not a setting of endturn.{did_you_mean(name, names)}")
        if text or name == "ENDTURN_API_KEY":
            is_list = parser._option_string_actions[names[name]].nargs == "+"
            value = text.split(",") if is_list and not text.startswith("[") else text
            argv = _as_words(parser, names[name], value, where=name)
            settings |= _parse(parser, argv, where=name)
    return settings


def _from_file(
    parser: argparse.ArgumentParser, path: Path, environ: Mapping[str, str]
) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        root, entries = yaml.compose(content), yaml.safe_load(content) or {}
    except yaml.MarkedYAMLError as error:  # Its full text quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"--config {path}: line {line} is not YAML: {error.problem}.") from None
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"--config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(entries, dict):
        raise SetupError(f"{path} must hold lines of the form 'flag-name: value'.")
    for flag, count in Counter(_flag(key.value) for key, _ in getattr(root, "value", ())).items():
        if count > 1:
            raise SetupError(f"{path}: '{flag[2:]}' is set twice.")

    settings: dict[str, Any] = {}
    passed_on: list[str] = []
    dotted: list[str] = []
    as_typed = yaml.load(content, yaml.BaseLoader) or {}
    for (key, value), typed in zip(entries.items(), as_typed.values(), strict=False):
        # YAML would turn a key of 0123 into 83, and a revision of 1.10 into 1.1.
        value = typed if _is_numeric(value) else value
        name, dot, keys = _flag(key).partition(".")
        name, where = full_name(parser, name), f"{path}: {key}"
        if name == "--api-key":
            value = _keys(entries[key], typed, where)
        elif value is None or value == []:
            continue
        written, value = value, expanded(value, environ, f" {where}")
        if value != written and value in ("true", "false") and name != "--api-key":
            value = value == "true"
        is_ours = name in parser._option_string_actions
        if dot:
            text = value if isinstance(value, str) else json.dumps(entries[key], default=str)
            (dotted if is_ours else passed_on).append(f"{name}.{keys}={text}")
        elif is_ours:
            settings |= _parse(parser, _as_words(parser, name, value, where=where), where=where)
        else:
            passed_on += _as_words(parser, name, value, where=where)
    settings |= _parse(parser, dotted, where=str(path))
    if "config" in settings:
        raise SetupError(f"{path}: a config file cannot name another.")
    return settings | {"engine_flags": passed_on}


def _keys(parsed: Any, typed: Any, where: str) -> list[str]:
    """As they were typed, since YAML reads `no` as false. A blank must not pass for no key."""
    keys = parsed if isinstance(parsed, list) else [parsed]
    if not keys or any(key is None for key in keys):
        raise SetupError(f"{where}: the key is empty. To serve without one, remove the line.")
    if any(isinstance(key, dict | list) for key in keys):
        raise SetupError(f"{where}: takes a key or a list of keys. Quote one that has brackets.")
    return typed if isinstance(typed, list) else [typed]


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(type(item) in (int, float) for item in items)


def _flag(key: object) -> str:
    name, dot, keys = str(key).strip().lstrip("-").partition(".")
    return with_dashes(f"--{name.lower()}{dot}{keys}")


def _as_words(parser: argparse.ArgumentParser, flag: str, value: Any, *, where: str) -> list[str]:
    action = parser._option_string_actions.get(flag)
    may_be_switch = action is None or action.nargs == "?"
    if (may_be_switch and isinstance(value, bool)) or (action and action.nargs == 0):
        word = str(value).strip().lower()
        if word not in _YES + _NO:
            raise SetupError(f"{where}: '{value}' is neither true nor false.")
        negated = f"--no-{flag[2:]}"
        can_negate = action is None or negated in action.option_strings
        return [flag] if word in _YES else [negated] * can_negate
    items = value if isinstance(value, list) else [value]
    texts = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in items]
    if action is None:
        return [flag, *texts]
    if not isinstance(action, argparse._AppendAction) and len(texts) != 1:
        raise SetupError(f"{where}: takes one value, not a list.")
    return [f"{flag}={text}" for text in texts]
