"""JSON as a dialect's schema, with one plain cause for each refusal."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from endturn.core.errors import RequestError, missing
from endturn.core.objections import Objections
from endturn.core.validation_errors import path_of, rule_of
from endturn.dialects.unknown_fields import DialectModel, object_to_extras

ShapeT = TypeVar("ShapeT", bound=DialectModel)
T = TypeVar("T")


def validate(shape: type[ShapeT], data: dict[str, Any], objections: Objections) -> ShapeT:
    try:
        body = shape.model_validate(data, context=objections.client_names)
    except ValidationError as error:
        # A union reports each of its branches. The one that got furthest is what was meant.
        details = error.errors(include_url=False)[:16]
        located = [(_locate(detail, data, objections.client_names), detail) for detail in details]
        same_field = [pair for pair in located if pair[0][:1] == located[0][0][:1]]
        path, detail = max(same_field, key=lambda pair: (len(pair[0]), _is_about_value(pair[1])))
        raise _refusal(path, detail) from None
    object_to_extras(body, objections)
    objections.client_names |= shape.CLIENT_NAMES
    return body


def required(value: T | None, param: str) -> T:
    """For a field that only some values of its siblings call for."""
    if value is None:
        raise RequestError(param, "is required.", code="missing_parameter")
    return value


def _locate(detail: ErrorDetails, data: Any, client_names: Mapping[str, str]) -> list[str | int]:
    """An error's place in the JSON, without the names that pydantic gives to union branches."""
    if detail["type"] == "refusal_at":
        return [detail["ctx"]["at"]]
    path: list[str | int] = []
    for step in detail["loc"]:
        step = client_names.get(str(step), step) if not path else step
        in_list = isinstance(data, list) and isinstance(step, int) and step < len(data)
        if in_list or (isinstance(data, dict) and step in data):
            path.append(step)
            data = data[step]
    if detail["type"] == "missing" and path[-1:] != [detail["loc"][-1]]:
        path.append(detail["loc"][-1])
    return path


def _is_about_value(detail: ErrorDetails) -> bool:
    return not detail["type"].endswith("_type")


def _refusal(path: list[str | int], detail: ErrorDetails) -> RequestError:
    param = path_of(path) or None
    kind, value = detail["type"], detail["input"]
    if kind == "missing":
        return missing(param, str(path[-1]), [k for k in list(value)[:64] if k != path[-1]])
    return RequestError(param, rule_of(detail))
