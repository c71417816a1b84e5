"""Put the real request schemas on the OpenAPI page.

Our routes read their own bodies, so FastAPI does not know their shapes.
"""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from endturn.dialects.completions import CompletionBody
from endturn.dialects.fields.model import DialectModel
from endturn.params import ABOUT, MAX_LOGPROBS, GenerationParams

Bodies = Mapping[str, type[DialectModel]]

_REF = "#/components/schemas/{model}"


def document_bodies(app: FastAPI, json: Bodies, forms: Bodies) -> None:
    bodies = {**json, **forms}
    document = app.openapi()  # FastAPI keeps this object and serves it.
    refs, definitions = models_json_schema(
        [(shape, "validation") for shape in bodies.values()], ref_template=_REF
    )
    schemas = definitions["$defs"]
    for path, shape in bodies.items():
        media_type = "multipart/form-data" if path in forms else "application/json"
        document["paths"][path]["post"]["requestBody"] = {
            "required": True,
            "content": {media_type: {"schema": refs[shape, "validation"]}},
        }
        properties = schemas[shape.__name__]["properties"]
        properties |= {name: {"description": "A label or hint."} for name in sorted(shape.HINTS)}
        if issubclass(shape, GenerationParams):
            _describe_parameters(properties, counts_logprobs=shape is CompletionBody)
            properties |= {alias: properties[name] for alias, name in shape.RENAMED.items()}
    for schema in schemas.values():
        if schema.get("additionalProperties") is True:  # We keep unknown fields only to name them.
            del schema["additionalProperties"]
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)


def _describe_parameters(properties: dict[str, Any], *, counts_logprobs: bool) -> None:
    if counts_logprobs:
        properties["logprobs"] = {"type": "integer", "minimum": 0, "maximum": MAX_LOGPROBS}
    for name, about in ABOUT.items():
        properties[name]["description"] = about.description
        for alias in about.aliases:
            properties[alias] = properties[name] | {"description": f"Another name for `{name}`."}
