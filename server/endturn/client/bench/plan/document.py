"""A YAML file, the environment and the flags, as one config."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from endturn.client.bench.plan import sampling
from endturn.client.bench.plan.config import Config
from endturn.errors import SetupError
from endturn.problems import explain

# A bare $NAME counts only as a whole value, so that a stop string may hold a dollar sign.
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}|^\$([A-Z_][A-Z\d_]*)$")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would let the last of two equal keys win."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return node


def read_config(path: Path | None, overrides: Mapping[str, Any]) -> Config:
    """`overrides` maps dotted keys to the values that replace the file's."""
    document = _expanded(_parse(path), "") if path else {}
    for dotted, value in overrides.items():
        _put(document, dotted.split("."), value)
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        raise explain(error, secret="endpoint_config") from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"{error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # Its full text quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"line {line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError):
        raise SetupError("this is not YAML text. Save it as UTF-8.") from None
    if not isinstance(document, dict):
        raise SetupError("this is not a config. 'endturn bench --init online' writes one.")
    return document


def _expanded(value: Any, place: str) -> Any:
    def look_up(found: re.Match[str]) -> str:
        name, default = found[1] or found[3], found[2]
        if (text := os.environ.get(name, default)) is None:
            raise SetupError(f"{place[1:]}: the environment variable {name} is not set.")
        return text

    if isinstance(value, dict):
        return {key: _expanded(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, f"{place}[{i}]") for i, item in enumerate(value)]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


def _put(section: Any, keys: list[str], value: Any) -> None:
    if not isinstance(section, dict):
        return  # Validation names it.
    key, *rest = keys
    if rest:
        section[key] = section.get(key) or {}
        _put(section[key], rest, value)
        return
    for alias in [k for k in section if sampling.canonical(k) == sampling.canonical(key)]:
        del section[alias]
    section[key] = value
