"""Validates a JSON body against its schema, and reports one clear cause if it is invalid."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from endturn.core.errors import RequestError, missing
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams, is_empty
from endturn.core.validation_errors import path_of, rule_of
from endturn.dialects.unknown_fields import DialectModel, check_unknown_fields

ShapeT = TypeVar("ShapeT", bound=DialectModel)
T = TypeVar("T")


def validate(shape: type[ShapeT], data: dict[str, Any], objections: Objections) -> ShapeT:
    """Parse `data` as `shape`, and report its undeclared fields to `objections`."""
    if "max_completion_tokens" in data and issubclass(shape, GenerationParams):
        data = _with_one_limit(data, objections)
    try:
        body = shape.model_validate(data, context=objections.client_names)
    except ValidationError as error:
        details = error.errors(include_url=False)[:16]
        raise first_refusal(details, data, objections.client_names) from None
    check_unknown_fields(body, objections)
    objections.client_names |= shape.CLIENT_NAMES
    return body


def first_refusal(
    details: list[ErrorDetails], data: dict[str, Any], client_names: Mapping[str, str]
) -> RequestError:
    """Return the error for the first field of `data` that pydantic found invalid."""
    # A union reports an error for each branch. The caller meant the one that got furthest.
    located = [(_locate(detail, data, client_names), detail) for detail in details]
    same_field = [pair for pair in located if pair[0][:1] == located[0][0][:1]]
    path, detail = max(same_field, key=lambda pair: (len(pair[0]), _is_about_value(pair[1])))
    param = path_of(path) or None
    if detail["type"] == "missing":
        present = [key for key in list(detail["input"])[:64] if key != path[-1]]
        return missing(param, str(path[-1]), present)
    return RequestError(param, rule_of(detail))


def required(value: T | None, param: str) -> T:
    """Return the value, or refuse the request. Use it where other fields make one required."""
    if value is None:
        raise RequestError(param, "is required.", code="missing_parameter")
    return value


def _with_one_limit(data: dict[str, Any], objections: Objections) -> dict[str, Any]:
    """Drop and name a `max_tokens` that its newer name contradicts, as vLLM prefers that one."""
    older, newer = data.get("max_tokens"), data["max_completion_tokens"]
    if is_empty(older) or is_empty(newer) or older == newer:
        return data
    objections.ignore("max_tokens")
    return {name: value for name, value in data.items() if name != "max_tokens"}


def _locate(detail: ErrorDetails, data: Any, client_names: Mapping[str, str]) -> list[str | int]:
    """Return an error's path in the JSON, without pydantic's names for union branches."""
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
