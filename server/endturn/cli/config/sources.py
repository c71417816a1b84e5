"""Gather the settings from flags, `ENDTURN_*` variables and a YAML file, in that precedence.

The variables and the file are rewritten as flags, so one parser checks all three. vLLM's own
variables fill what is left.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from endturn.cli.config.argv import full_name, sort_words, with_dashes
from endturn.cli.config.flags import Extend, Switch, SwitchOrUrl
from endturn.cli.config.key_limits import settle_limits
from endturn.cli.config.keys import (
    KEY_FLAGS,
    check_distinct,
    keys_as_words,
    read_keys,
    split_limits,
)
from endturn.cli.config.vllm_flags import RULES
from endturn.cli.config.vllm_variables import from_vllm_variables
from endturn.core.config_file import expanded, read_yaml
from endturn.core.errors import SetupError, did_you_mean
from endturn.core.options import values

_PREFIX = "ENDTURN_"


def gather_settings(
    parser: argparse.ArgumentParser, argv: list[str], environ: Mapping[str, str]
) -> dict[str, Any]:
    """Return the settings that were given, by name.

    `engine_flags` holds the flags that are not ours, and `warnings` names those with no effect.
    `overridden` names the file's settings to which a flag or a variable gives another value.
    `models` and `also` hold the settings of further models, each in the same form.
    """
    command = sort_words(parser, argv)
    given, passed_on = vars(parser.parse_args(command.ours)), command.engine
    settings = _from_environment(parser, environ) | given | read_keys(given, environ)
    if "config" in settings:
        from_file = _from_file(parser, Path(settings["config"]).expanduser(), environ)
        if command.before_model and from_file.keys() & {"model", "models"}:
            raise SetupError(
                f"{command.before_model} is followed by a word that it does not take. Remove the "
                "word, or if it is a model to serve, put it right after 'serve'."
            )
        # vLLM's parser also lets the last of two equal flags win.
        passed_on = [*from_file["engine_flags"], *passed_on]
        differing = (
            name for name in from_file if settings.get(name, from_file[name]) != from_file[name]
        )
        settings = from_file | settings | {"overridden": sorted(differing)}
    if "also" in settings:
        settings["also"] = [
            _from_entry(parser, entry, entry, "--also", environ) for entry in settings["also"]
        ]
    if command.key_is_like_a_model and "model" not in given:
        raise SetupError(
            "The last value of --api-key looks like a model. Put MODEL right after 'serve', "
            "or if it is a key, write --api-key=KEY."
        )
    if command.may_hold_model and settings.keys().isdisjoint({"model", "models"}):
        raise SetupError(
            f"No model is named, and {command.may_hold_model} may have taken it for a value. "
            "Put MODEL right after 'serve'."
        )
    settings |= from_vllm_variables(environ, settings)
    check_distinct(settings)
    settle_limits(settings)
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
        if text or name in ("ENDTURN_API_KEY", "ENDTURN_NAMED_API_KEY"):
            is_list = parser._option_string_actions[names[name]].nargs == "+"
            is_list |= name == "ENDTURN_ALSO" and not text.startswith("{")
            value = text.split(",") if is_list and not text.startswith("[") else text
            argv = _as_words(parser, names[name], value, where=name)
            parsed = _parse(parser, argv, where=name)
            settings |= parsed | read_keys(parsed, environ, name)
    return settings


def _from_file(
    parser: argparse.ArgumentParser, path: Path, environ: Mapping[str, str]
) -> dict[str, Any]:
    try:
        entries, as_typed = (content or {} for content in read_yaml(path))
    except SetupError as error:
        raise SetupError(f"--config {path}: {error}") from None
    if not isinstance(entries, dict):
        raise SetupError(f"{path} must hold lines of the form 'flag-name: value'.")
    settings = _from_mapping(parser, entries, as_typed, str(path), environ)
    if "config" in settings:
        raise SetupError(f"{path}: a config file cannot name another.")
    return settings


def _from_entry(
    parser: argparse.ArgumentParser, entry: Any, typed: Any, where: str, environ: Mapping[str, str]
) -> dict[str, Any]:
    """Return the settings of one of several models, from its name or a mapping of its flags."""
    if isinstance(typed, str):
        entry = typed = {"model": typed}
    settings = (
        _from_mapping(parser, entry, typed, where, environ) if isinstance(entry, dict) else {}
    )
    if not settings.get("model"):
        raise SetupError(f"{where}: each model is a name, or flags with 'model' among them.")
    return settings


def _from_mapping(
    parser: argparse.ArgumentParser,
    entries: Mapping[Any, Any],
    as_typed: Mapping[str, Any],
    path: str,
    environ: Mapping[str, str],
) -> dict[str, Any]:
    """Return the settings in a mapping of flags. `as_typed` has the same values as text."""
    for flag, count in Counter(map(_flag, entries)).items():
        if count > 1:
            raise SetupError(f"{path}: '{flag[2:]}' is set twice, in two spellings. Keep one.")
    settings: dict[str, Any] = {}
    passed_on: list[str] = []
    dotted: list[str] = []
    for key, value in entries.items():
        typed = as_typed.get(str(key), value)
        if _flag(key) == "--models":
            if not value or not isinstance(value, list):
                raise SetupError(f"{path}: models: takes a list of models.")
            settings["models"] = [
                _from_entry(parser, *each, f"{path}: models[{i}]", environ)
                for i, each in enumerate(zip(value, typed, strict=True))
            ]
            continue
        # YAML would turn a key of 0123 into 83, and a revision of 1.10 into 1.1.
        value = typed if _is_numeric(value) else value
        name, dot, keys = _flag(key).partition(".")
        name, where = full_name(parser, name), f"{path}: {key}"
        if name == "--named-api-key" and not dot:
            typed, limits = split_limits(typed, environ, where)
            settings |= {"named_key_limits": limits} if limits else {}
            if not typed:
                continue
        if name in KEY_FLAGS and not dot:
            words = [f"{name}={text}" for text in keys_as_words(name, typed, where)]
            settings |= read_keys(_parse(parser, words, where=where), environ, where)
            continue
        if value is None or value == []:
            continue
        written, value = value, expanded(value, environ, where)
        if value != written and value in ("true", "false"):
            value = value == "true"
        is_ours = name in parser._option_string_actions
        if dot:
            text = value if isinstance(value, str) else json.dumps(entries[key], default=str)
            (dotted if is_ours else passed_on).append(f"{name}.{keys}={text}")
        elif is_ours:
            settings |= _parse(parser, _as_words(parser, name, value, where=where), where=where)
        else:
            passed_on += _as_words(parser, name, value, where=where)
    settings |= _parse(parser, dotted, where=path)
    return settings | {"engine_flags": passed_on}


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(type(item) in (int, float) for item in items)


def _flag(key: object) -> str:
    name, dot, keys = str(key).strip().lstrip("-").partition(".")
    return with_dashes(f"--{name.lower()}{dot}{keys}")


def _as_words(parser: argparse.ArgumentParser, flag: str, value: Any, *, where: str) -> list[str]:
    """Rewrite the value of a variable or a config key as words of a command line."""
    action = parser._option_string_actions.get(flag)
    if isinstance(action, SwitchOrUrl) and flag != action.option_strings[0]:
        action = Switch([action.option_strings[0]], action.dest)
    may_be_switch = action is None or action.nargs == "?"
    if (may_be_switch and isinstance(value, bool)) or (action and action.nargs == 0):
        try:
            is_on = values.boolean(str(value))
        except argparse.ArgumentTypeError as error:
            raise SetupError(f"{where}: {error}.") from None
        negated = f"--no-{flag[2:]}"
        can_negate = action is None or negated in action.option_strings
        return [flag] if is_on else [negated] * can_negate
    items = value if isinstance(value, list) else [value]
    texts = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in items]
    if action is None:
        return [flag, *texts]
    if not isinstance(action, Extend) and len(texts) != 1:
        raise SetupError(f"{where}: takes one value, not a list.")
    return [f"{flag}={text}" for text in texts]
