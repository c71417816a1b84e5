"""A body's bytes as JSON, refusing early what would be costly to build."""

import codecs
import json
from typing import Any

from pydantic_core import from_json

from endturn.errors import RequestError, shorten
from endturn.http.errors import over_limit
from endturn.http.settings import Limits

_QUICK_TO_REPARSE = 2**20


def decode_body(raw: bytes, limits: Limits) -> dict[str, Any]:
    containers = raw.count(b"[") + raw.count(b"{")
    # An upper bound, found without parsing: 32 MiB of empty lists would take a gigabyte.
    if containers + raw.count(b",") > limits.max_json_values:
        what = "The body has too many commas and opening brackets"
        raise over_limit(None, what, "--max-json-values", limits.max_json_values, 413)
    try:
        data = from_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise _explain(error, raw, limits) from None
    if not isinstance(data, dict):
        raise RequestError(None, "The body must be a JSON object.", code="invalid_json")

    for name in ("messages", "input"):
        items = data.get(name)
        if isinstance(items, list) and len(items) > limits.max_messages and _holds_objects(items):
            raise over_limit(name, f"there are {len(items)}", "--max-messages", limits.max_messages)
    if containers > limits.max_json_depth:
        for name, value in data.items():
            if _is_deeper_than(value, limits.max_json_depth - 1):
                raise _too_deep(shorten(name), limits)
    return data


def _holds_objects(items: list[Any]) -> bool:
    """An embedding's input may be a long list of token ids, which are not messages."""
    return not isinstance(items[0], int)


def _is_deeper_than(value: Any, depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(depth):
        children = (c for node in level for c in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
        if not level:
            return False
    return bool(level)


def _too_deep(name: str | None, limits: Limits) -> RequestError:
    return over_limit(
        name, "the JSON is nested too deeply", "--max-json-depth", limits.max_json_depth
    )


def _explain(error: ValueError, raw: bytes, limits: Limits) -> RequestError:
    if "recursion limit" in str(error):
        return _too_deep(None, limits)
    if "escape" in str(error) and (path := _find_half_character(raw)):
        return RequestError(
            path,
            "holds half of a UTF-16 surrogate pair, as when a text is cut inside an emoji.",
            code="invalid_json",
        )
    reason = f"The body is not valid JSON: {error}." if raw.strip() else "The JSON body is missing."
    return RequestError(None, reason, code="invalid_json")


def _find_half_character(raw: bytes) -> str | None:
    """Python's parser accepts a lone surrogate, and so can show where it is."""
    try:
        pending = [("", json.loads(raw) if len(raw) < _QUICK_TO_REPARSE else None)]
    except (ValueError, RecursionError):
        return None
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in value.items() if key.isascii()]
        elif isinstance(value, list):
            pending += [(f"{path}[{i}]", item) for i, item in enumerate(value)]
        elif isinstance(value, str) and value.encode(errors="ignore").decode() != value:
            return shorten(path.removeprefix("."))
    return None
