"""Read a YAML config file, and fill in `${NAME}` and `${NAME:-default}` in its values."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from endturn.core.errors import SetupError

# A bare $NAME counts only as a whole value, so that a stop string may hold a dollar sign.
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}|^\$([A-Z_][A-Z\d_]*)$")


def read_yaml(path: Path) -> tuple[Any, Any]:
    """Return a file's content twice: as YAML reads it, and with every scalar as it was typed.

    A repeated key is an error. No error quotes a value, which could be a secret, or names the file.
    """
    try:
        content = path.read_bytes()
        return yaml.load(content, _Loader), yaml.load(content, _TextLoader)
    except OSError as error:
        raise SetupError(f"{error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The problem quotes a value that begins with * or !, as an alias or a tag.
        problem = re.sub(r""" (['"])(?!<).{2,}\1""", "", str(error.problem))
        raise SetupError(f"line {line} is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise SetupError("this is not YAML text. Save it as UTF-8.") from None
    except ValueError:
        reason = "a value looks like a date or a number, and is not one. Put it in quotes."
        raise SetupError(reason) from None


def expanded(value: Any, environ: Mapping[str, str], place: str = "") -> Any:
    """Return the value with its variables filled in. `place` names the value in an error."""

    def look_up(found: re.Match[str]) -> str:
        name, default = found[1] or found[3], found[2]
        if (text := environ.get(name, default)) is None:
            raise SetupError(f"{place}: the environment variable {name} is not set.")
        return text

    if isinstance(value, dict):
        prefix = place and f"{place}."
        return {key: expanded(item, environ, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [expanded(item, environ, f"{place}[{i}]") for i, item in enumerate(value)]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"'{key.value}' is set twice. Keep one, or write several values as a list"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


class _TextLoader(yaml.SafeLoader):
    """Reads every scalar as the text that was typed. Unlike BaseLoader, it follows merges (<<)."""

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        f"tag:yaml.org,2002:{kind}": yaml.SafeLoader.construct_scalar
        for kind in ("null", "bool", "int", "float", "timestamp")
    }
