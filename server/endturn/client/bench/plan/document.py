"""A YAML file, the environment and the flags, as one config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from endturn.client.bench.plan import sampling
from endturn.client.bench.plan.config import Config
from endturn.errors import SetupError
from endturn.problems import explain
from endturn.variables import expanded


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
    document = expanded(_parse(path), os.environ) if path else {}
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
