"""Settings from flags, `ENDTURN_*` variables and a YAML file, in that order of precedence.

The variables and the file are rewritten as flags, so one parser checks all three.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from endturn.errors import SetupError, did_you_mean

_PREFIX = "ENDTURN_"
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def gather_settings(
    parser: argparse.ArgumentParser, argv: list[str], environ: Mapping[str, str]
) -> dict[str, Any]:
    """The settings that were given, by name. `engine_flags` holds those that we do not know."""
    given = _parse(parser, argv)
    passed_on = given["engine_flags"]
    if passed_on and not passed_on[0].startswith("-"):
        if "model" in given:
            raise SetupError("The model is given twice: as MODEL and as --model.")
        given["model"] = passed_on.pop(0)

    settings = _from_environment(parser, environ) | given
    if "config" in settings:
        from_file = _from_file(parser, Path(settings["config"]).expanduser())
        # vLLM's parser also lets the last of two equal flags win.
        passed_on = [*from_file["engine_flags"], *passed_on]
        settings = from_file | settings
    return settings | {"engine_flags": passed_on}


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> dict[str, Any]:
    known, unknown = parser.parse_known_args(argv)
    return vars(known) | {"engine_flags": unknown}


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
            settings |= _parse_one(parser, names[name], value, where=name)
    return settings


def _from_file(parser: argparse.ArgumentParser, path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        root, entries = yaml.compose(content), yaml.safe_load(content) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"--config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(entries, dict):
        raise SetupError(f"{path} must hold lines of the form 'flag-name: value'.")
    for flag, count in Counter(_flag(key.value) for key, _ in getattr(root, "value", ())).items():
        if count > 1:
            raise SetupError(f"{path}: '{flag[2:]}' is set twice.")

    settings: dict[str, Any] = {}
    passed_on: list[str] = []
    as_typed = yaml.load(content, yaml.BaseLoader) or {}
    for (key, value), typed in zip(entries.items(), as_typed.values(), strict=False):
        # YAML would turn a key of 0123 into 83, and a revision of 1.10 into 1.1.
        value = typed if _is_numeric(value) else value
        if value is not None:
            settings |= _parse_one(parser, _flag(key), value, where=f"{path}: {key}")
            passed_on += settings["engine_flags"]
    if "config" in settings:
        raise SetupError(f"{path}: a config file cannot name another.")
    return settings | {"engine_flags": passed_on}


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(type(item) in (int, float) for item in items)


def _flag(key: object) -> str:
    return "--" + str(key).strip().lstrip("-").lower().replace("_", "-")


def _parse_one(
    parser: argparse.ArgumentParser, flag: str, value: Any, *, where: str
) -> dict[str, Any]:
    action = parser._option_string_actions.get(flag)
    if action.nargs == 0 if action else isinstance(value, bool):
        word = str(value).strip().lower()
        if word not in _YES + _NO:
            raise SetupError(f"{where}: '{value}' is neither true nor false.")
        negated = f"--no-{flag[2:]}"
        can_negate = action is None or negated in action.option_strings
        argv = [flag] if word in _YES else [negated] * can_negate
    else:
        items = value if isinstance(value, list) else [value]
        texts = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in items]
        repeats = isinstance(action, argparse._AppendAction)
        if action and not repeats and len(texts) != 1:
            raise SetupError(f"{where}: takes one value, not a list.")
        argv = [f"{flag}={text}" for text in texts] if action else [flag, *texts]
    try:
        return _parse(parser, argv)
    except SetupError as error:
        raise SetupError(f"{where}: {str(error).partition(': ')[2]}") from None
