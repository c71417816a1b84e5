"""JSON as a dialect's schema, with one plain cause for each refusal."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from endturn.dialects.vllm_fields import LACKING
from endturn.errors import RequestError, did_you_mean, shorten
from endturn.objections import Objections
from endturn.params import ALIASES, GenerationParams, RequestModel, is_empty
from endturn.problems import path_of, rule_of

ShapeT = TypeVar("ShapeT", bound="DialectModel")
T = TypeVar("T")


class DialectModel(RequestModel):
    """A shape that knows more fields than it acts on."""

    HINTS: ClassVar[frozenset[str]] = frozenset()
    """Labels and hints, which ask for no change in the answer."""
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {}
    """Fields of the dialect that endturn lacks, each with its reason."""
    SPELLING: ClassVar[Mapping[str, str]] = {}
    """The dialect's names for the internal request's fields, to use in errors."""

    @property
    def allows_unknown_keys(self) -> bool:
        """Whether it is our own earlier output, to which SDKs add keys of their own."""
        return False


def validate(shape: type[ShapeT], data: dict[str, Any], objections: Objections) -> ShapeT:
    try:
        body = shape.model_validate(data, context=objections.spelling)
    except ValidationError as error:
        # A union reports each of its branches. The one that got furthest is what was meant.
        details = error.errors(include_url=False)[:16]
        located = [(_locate(detail, data, objections.spelling), detail) for detail in details]
        same_field = [pair for pair in located if pair[0][:1] == located[0][0][:1]]
        path, detail = max(same_field, key=lambda pair: (len(pair[0]), _is_about_value(pair[1])))
        raise _refusal(path, detail) from None
    for prefix, owner, name, value in _unknown_fields(body, ""):
        _object_to(prefix + shorten(name), owner, name, value, objections)
    objections.spelling |= shape.SPELLING
    return body


def required(value: T | None, param: str) -> T:
    """For a field that only some values of its siblings call for."""
    if value is None:
        raise RequestError(param, "is required.", code="missing_parameter")
    return value


def _locate(detail: ErrorDetails, data: Any, spelling: Mapping[str, str]) -> list[str | int]:
    """An error's place in the JSON, without the names that pydantic gives to union branches."""
    if detail["type"] == "refusal_at":
        return [detail["ctx"]["at"]]
    path: list[str | int] = []
    for step in detail["loc"]:
        step = spelling.get(str(step), step) if not path else step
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
        similar = did_you_mean(str(path[-1]), [k for k in list(value)[:64] if k != path[-1]])
        found = similar.replace("Did you mean", "Is it misspelt as")
        return RequestError(param, f"is required.{found}", code="missing_parameter")
    return RequestError(param, rule_of(detail))


def _unknown_fields(
    shape: RequestModel, prefix: str
) -> Iterator[tuple[str, RequestModel, str, Any]]:
    if isinstance(shape, DialectModel) and shape.allows_unknown_keys:
        return
    for name, value in (shape.model_extra or {}).items():
        yield prefix, shape, name, value
    fields = shape.__dict__
    for name in shape.model_fields_set & fields.keys():
        value = fields[name]
        if isinstance(value, RequestModel):
            yield from _unknown_fields(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], RequestModel):
            for i, item in enumerate(value):
                yield from _unknown_fields(item, f"{prefix}{name}[{i}].")


def _object_to(
    param: str, owner: RequestModel, name: str, value: Any, objections: Objections
) -> None:
    hints, unsupported = (
        (owner.HINTS, owner.UNSUPPORTED) if isinstance(owner, DialectModel) else ((), {})
    )
    if name in hints or is_empty(value) or (name in unsupported and value is False):
        return
    lacking = LACKING.get(name) if param == name else None  # They are all at the top of a body.
    if lacking and value == lacking.neutral:
        return
    if value is False or not objections.strict:  # UIs send their switches unasked.
        objections.ignore(param)
    elif name in unsupported:
        objections.unsupported(param, unsupported[name])
    elif lacking:
        objections.unsupported(param, lacking.reason)
    else:
        known = [field.alias or key for key, field in type(owner).model_fields.items()]
        known += [
            *hints,
            *([*ALIASES, *owner.RENAMED] if isinstance(owner, GenerationParams) else ()),
        ]
        objections.unknown(param, f"unknown parameter.{did_you_mean(name, known)}")
