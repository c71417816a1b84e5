"""Which constraint a request puts on its answer, if any."""

from typing import Any

from pydantic_core import from_json

from endturn.errors import RequestError
from endturn.generation.grammar import Constraint, enforceable
from endturn.params import GenerationParams, StructuredOutputs
from endturn.request import JsonFormat, Objections

_FIELD = "structured_outputs"


def answer_constraint(
    response_format: JsonFormat | None, params: GenerationParams, objections: Objections
) -> Constraint | None:
    if response_format and params.structured_outputs:
        raise RequestError(_FIELD, "cannot be combined with a JSON format. Send one of them.")
    if response_format:
        param = "response_format"
        schema = checked_schema(response_format.schema, param, response_format.strict, objections)
        return Constraint("json", schema, param)
    if params.structured_outputs:
        return _from_structured_outputs(params.structured_outputs, objections)
    return None


def checked_schema(schema: Any, param: str, strict: bool, objections: Objections) -> dict[str, Any]:
    """The part of a schema that a grammar can hold the answer to. The rest is refused or named."""
    usable, unenforced = enforceable(schema, param)
    if unenforced and strict:
        raise RequestError(
            param,
            f"the schema's '{unenforced[0]}' cannot be enforced. "
            "Remove it, or set strict to false.",
            code="unsupported_parameter",
        )
    for path in unenforced:
        objections.ignore(f"{param}.{path}")
    return usable


def _from_structured_outputs(given: StructuredOutputs, objections: Objections) -> Constraint:
    options: dict[Any, Any] = {
        "json": given.json_schema,
        "json_object": given.json_object or None,
        "regex": given.regex,
        "choice": given.choice or None,
        "grammar": given.grammar,
        "structural_tag": given.structural_tag,
    }
    chosen = [(kind, value) for kind, value in options.items() if value is not None]
    if len(chosen) != 1:
        raise RequestError(_FIELD, f"needs exactly one of {', '.join(options)}.")
    [(kind, value)] = chosen
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    if kind in ("json", "structural_tag") and isinstance(value, str):
        value = _parse_object(value, f"{_FIELD}.{kind}")
    if kind == "json":
        value = checked_schema(value, _FIELD, False, objections)
    return Constraint(kind, value, _FIELD)


def _parse_object(text: str, param: str) -> dict[str, Any]:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(param, f"is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError(param, "must be a JSON object.")
    return value
