"""The parameter declarations as plain data, for `GET /v1/parameters` and the docs."""

from typing import Any

from endturn.core.params.declarations import NEUTRAL, PARAM_INFO, GenerationParams

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "maxItems", "maxLength")


def describe_parameters() -> list[dict[str, Any]]:
    schemas = GenerationParams.model_json_schema()["properties"]
    entries = []
    for name, info in PARAM_INFO.items():
        forms = [f for f in schemas[name].get("anyOf", [schemas[name]]) if f.get("type") != "null"]
        entries.append(
            {
                "name": name,
                "aliases": list(info.aliases),
                "type": " or ".join(_type_name(form) for form in forms),
                "range": {key: form[key] for form in forms for key in _BOUNDS if key in form},
                "default": NEUTRAL[name],
                "needs": info.needs,
                "description": info.description,
            }
        )
    return entries


def _type_name(form: dict[str, Any]) -> str:
    if "const" in form:
        return f'"{form["const"]}"'
    return str(form.get("type", "object" if "$ref" in form else "any"))
