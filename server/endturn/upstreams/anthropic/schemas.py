"""Reduces a JSON Schema to what Anthropic enforces: the keywords that its SDK keeps."""

import json
from collections.abc import Mapping
from typing import Any

from endturn.core.errors import shorten
from endturn.core.objections import Objections
from endturn.upstreams.transport import Json

_KEPT = ("type", "required", "title", "description", "$ref")
_NOTES = (
    *("default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("$schema", "$id", "$comment"),
)
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
)


def enforceable(
    schema: Mapping[str, Any], param: str, strict: bool, objections: Objections
) -> Json:
    """Return the reduced schema. Dropped keywords go into descriptions, for the model to read."""
    lost: dict[str, None] = {}
    reduced: Json = _reduce(schema, lost)
    for keyword in map(shorten, lost):
        if strict and keyword != "oneOf":  # oneOf equals anyOf unless its options overlap.
            reason = f"the anthropic engine cannot enforce '{keyword}', as strict demands."
            objections.reject_unless_warn(param, reason, lost=[f"{param}.{keyword}"])
        else:
            objections.ignore(f"{param}.{keyword}")
    return reduced


def _reduce(schema: Any, lost: dict[str, None]) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    kept: Json = {}
    described: Json = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
            kept[keyword] = {name: _reduce(each, lost) for name, each in value.items()}
        elif keyword in ("anyOf", "allOf") and isinstance(value, list):
            kept[keyword] = [_reduce(each, lost) for each in value]
        elif keyword == "oneOf" and isinstance(value, list) and "anyOf" not in schema:
            kept["anyOf"], lost[keyword] = [_reduce(each, lost) for each in value], None
        elif keyword == "items" and isinstance(value, Mapping):
            kept[keyword] = _reduce(value, lost)
        elif _is_kept(keyword, value):
            kept[keyword] = value
        elif value is not None:
            described[keyword] = value
            if keyword not in _NOTES:
                lost[keyword] = None
    kind = kept.get("type")
    if kind == "object" or (isinstance(kind, list) and "object" in kind) or "properties" in kept:
        kept["additionalProperties"] = False
    if described := {keyword: value for keyword, value in described.items() if keyword[:1] != "$"}:
        note = json.dumps(described, ensure_ascii=False)
        kept["description"] = f"{kept.get('description', '')}\n\n{note}".lstrip()
    return kept


def _is_kept(keyword: str, value: Any) -> bool:
    match keyword:
        case "enum":
            return isinstance(value, list) and not any(isinstance(v, dict | list) for v in value)
        case "const":
            return not isinstance(value, dict | list)
        case "format":
            return value in _FORMATS
        case "minItems":
            return value in (0, 1)
        case "additionalProperties":
            return value is False
    return keyword in _KEPT and value is not None
