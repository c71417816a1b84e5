"""`${NAME}` and `${NAME:-default}` in a config file's values."""

import re
from collections.abc import Mapping
from typing import Any

from endturn.core.errors import SetupError

# A bare $NAME counts only as a whole value, so that a stop string may hold a dollar sign.
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}|^\$([A-Z_][A-Z\d_]*)$")


def expanded(value: Any, environ: Mapping[str, str], place: str = "") -> Any:
    def look_up(found: re.Match[str]) -> str:
        name, default = found[1] or found[3], found[2]
        if (text := environ.get(name, default)) is None:
            raise SetupError(f"{place[1:]}: the environment variable {name} is not set.")
        return text

    if isinstance(value, dict):
        return {key: expanded(item, environ, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [expanded(item, environ, f"{place}[{i}]") for i, item in enumerate(value)]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
