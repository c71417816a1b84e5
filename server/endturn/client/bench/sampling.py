"""Turns sampling settings from a config, a flag or a data set into a request's fields."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from endturn.core.errors import SetupError
from endturn.core.params import ALIASES, PARAM_INFO, GenerationParams, is_empty
from endturn.core.validation_errors import explain

_ON_THE_WIRE = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
NAMES = frozenset({*PARAM_INFO, *ALIASES, *_ON_THE_WIRE})


def request_fields(settings: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Validate the settings. Aliases and neutral values are kept, since servers differ on them."""
    fields: dict[str, Any] = {}
    for key, value in settings.items():
        if is_empty(value):
            continue
        name = _ON_THE_WIRE.get(key, key)
        if name in fields and fields[name] != value:
            raise SetupError(f"{prefix}{key}: '{name}' is set twice, to different values.")
        fields[name] = value
    if not fields:
        return fields
    try:
        checked = GenerationParams.model_validate(fields)
    except ValidationError as error:
        raise explain(error, prefix) from None
    # Use the parsed value, because a CSV cell is always text and pandas writes 2 as 2.0.
    return {
        name: getattr(checked, canonical(name)) if isinstance(value, str | float) else value
        for name, value in fields.items()
    }


def canonical(name: str) -> str:
    return _ON_THE_WIRE.get(name) or ALIASES.get(name, name)


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge settings. A later layer wins, even if it names the field by another alias."""
    return dict({canonical(item[0]): item for layer in layers for item in layer.items()}.values())
