"""Read the server's plain and named keys, in each form that a flag or a config gives them."""

import re
from collections.abc import Mapping
from typing import Any

from endturn.cli.config.key_limits import read_limits
from endturn.core.config_file import expanded
from endturn.core.credentials import read_access_key
from endturn.core.errors import SetupError

KEY_FLAGS = ("--api-key", "--named-api-key")

# A bare key that ends in base64's padding must not be read as a name.
_PAIR = re.compile(r"([\w.@-]{1,64})=(?!=*$)(.*)", re.ASCII | re.DOTALL)
_ANOTHER_PAIR = re.compile(r"[,;][\w.@-]+=[^=]")
_SECRETS = "secrets"
_FORM = "takes NAME=KEY, where a name has up to 64 letters, digits and _.@-, and a key is given."


def read_keys(
    settings: Mapping[str, Any], environ: Mapping[str, str], where: str | None = None
) -> dict[str, Any]:
    """Return the keys among the settings of one source, expanded and checked."""
    keys: dict[str, Any] = {}
    if plain := settings.get("api_key"):
        keys["api_key"] = [read_access_key(text, environ, where or "--api-key") for text in plain]
    if named := settings.get("named_api_key"):
        keys["named_api_key"] = [_pair(text, environ, where or "--named-api-key") for text in named]
    return keys


def split_limits(
    typed: Any, environ: Mapping[str, str], where: str
) -> tuple[list[Any], dict[str, Any]]:
    """Split a config's `named-api-key` into its keys, and the limits of the names that have any."""
    keys: list[Any] = []
    limits: dict[str, Any] = {}
    for item in typed if typed and isinstance(typed, list) else [typed]:
        if not (item and isinstance(item, dict)):
            keys.append(item)
            continue
        for name, entry in item.items():
            if not (entry and isinstance(entry, dict)):
                keys.append({name: entry})
                continue
            if name in limits:
                raise SetupError(f"{where}: '{name}' has limits twice. Keep one entry.")
            if not _PAIR.fullmatch(f"{name}=KEY") or "=" in name:
                raise SetupError(f"{where}: {_FORM}")
            # The secrets may be left out here, and come from a flag or a variable.
            keys += [{name: value} for key, value in entry.items() if key.lower() == _SECRETS]
            rest = {key: value for key, value in entry.items() if key.lower() != _SECRETS}
            filled = expanded(rest, environ, f"{where}: {name}")
            limits |= read_limits({name: filled}, where, also=[_SECRETS])
    return keys, limits


def keys_as_words(flag: str, typed: Any, where: str) -> list[str]:
    """Rewrite a config's key, list of keys or map of names to keys as the flag's values."""
    if typed in ("", [], {}):
        raise SetupError(f"{where}: the key is empty. Give one, or remove the line.")
    if isinstance(typed, str):
        return [typed]
    if isinstance(typed, list):
        return [word for item in typed for word in keys_as_words(flag, item, where)]
    if flag == "--api-key" or not isinstance(typed, dict):
        raise SetupError(f"{where}: takes a key or a list of keys.")
    if not all(keys and "=" not in name for name, keys in typed.items()):
        raise SetupError(f"{where}: {_FORM}")
    return [
        f"{name}={key}"
        for name, keys in typed.items()
        for key in keys_as_words("--api-key", keys, where)
    ]


def check_distinct(settings: Mapping[str, Any]) -> None:
    """Refuse a secret that would stand for two owners."""
    owners: dict[str, str | None] = dict.fromkeys(settings.get("api_key", ()))
    for name, key in settings.get("named_api_key", ()):
        if (other := owners.setdefault(key, name)) is None:
            problem = f"the key of '{name}' is also an --api-key"
        elif other != name:
            problem = f"one key has two names, '{other}' and '{name}'"
        else:
            continue
        raise SetupError(f"--named-api-key: {problem}. Give each a secret of its own.")


def _pair(text: str, environ: Mapping[str, str], where: str) -> tuple[str, str]:
    text = text.strip()
    # A variable may also hold the name, or the whole pair.
    found = _PAIR.fullmatch(text) or _PAIR.fullmatch(expanded(text, environ, where).strip())
    if not found:
        raise SetupError(f"{where}: {_FORM}")
    name, key = found[1], read_access_key(found[2], environ, f"{where}: {found[1]}")
    if _ANOTHER_PAIR.search(key):
        raise SetupError(f"{where}: one value holds several NAME=KEY pairs. Give each on its own.")
    return name, key
