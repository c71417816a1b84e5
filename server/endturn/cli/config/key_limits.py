"""Read the limits of named keys, and check them against the keys."""

import re
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from endturn.core.errors import SetupError, did_you_mean
from endturn.core.options import values
from endturn.http.settings import KeyLimits

_LIMITS = [field.name.replace("_", "-") for field in fields(KeyLimits)]
# Anything else that stands where a limit's name belongs may be a secret.
_LIKE_A_LIMIT = re.compile(r"[a-z]{1,12}(-[a-z]{1,12}){0,4}")


def read_limits(given: Mapping[str, Any], where: str, also: Sequence[str] = ()) -> dict[str, Any]:
    """Return each name's limits, as arguments of `KeyLimits`. `also` names other valid entries."""
    limits: dict[str, dict[str, Any]] = {}
    known = [*also, *_LIMITS]
    for name, entries in given.items():
        if not isinstance(entries, dict):
            raise SetupError(f"{where}: each name takes a mapping with {', '.join(known)}.")
        for spelt, value in entries.items():
            limit = spelt.lower().replace("_", "-")
            if limit not in known:
                shown = f"'{spelt}'" if value and _LIKE_A_LIMIT.fullmatch(limit) else "an entry"
                hint = did_you_mean(limit, known)
                raise SetupError(f"{where}: {name}: {shown} is none of {', '.join(known)}.{hint}")
            if limit in _LIMITS:
                own, field = limits.setdefault(name, {}), limit.replace("-", "_")
                if field in own:
                    raise SetupError(f"{where}: {name}: '{limit}' is set twice. Keep one.")
                read = _names if limit == "models" else _count
                own[field] = read(value, f"{where}: {name}: {limit}")
    return limits


def settle_limits(settings: dict[str, Any]) -> None:
    """Make `key_limits` a `KeyLimits` for each name. The flag's limits outrank the file's."""
    in_file = settings.pop("named_key_limits", {})
    by_flag = read_limits(settings.pop("key_limits", None) or {}, "--key-limits")
    names = {name for name, _ in settings.get("named_api_key", ())}
    for name in in_file | by_flag:
        if name not in names:
            hint = did_you_mean(name, names) or " Give it one under named-api-key."
            raise SetupError(f"The key '{name}' has limits and no secret.{hint}")
        limits = KeyLimits(**in_file.get(name, {}) | by_flag.get(name, {}))
        settings.setdefault("key_limits", {})[name] = limits


def describe_limits(limits: Mapping[str, KeyLimits]) -> dict[str, dict[str, Any]]:
    """Return the limits as `--key-limits` takes them."""
    return {
        name: {
            limit: sorted(value) if limit == "models" else value
            for limit in _LIMITS
            if (value := getattr(own, limit.replace("-", "_")))
        }
        for name, own in limits.items()
    }


def _names(value: Any, where: str) -> frozenset[str]:
    names = value if isinstance(value, list) else [value]
    if not names or not all(name and isinstance(name, str) for name in names):
        raise SetupError(f"{where}: takes one or more names. To allow every model, remove it.")
    return frozenset(names)


def _count(value: Any, where: str) -> int:
    try:
        return values.size(str(value))
    except ArgumentTypeError:  # Its message would quote the value, which may be a misplaced secret.
        reason = "takes a count above 0, such as 8 or 100k. For no limit, remove it."
        raise SetupError(f"{where}: {reason}") from None
