"""Serve the OpenAPI document, with the real request schemas and an example of each.

Our routes read their own bodies, so FastAPI does not know their shapes.
"""

import copy
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema

from endturn.backends.models import Models
from endturn.dialects.base import Body
from endturn.dialects.batches import BatchBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.fields.model import DialectModel
from endturn.http.route_examples import FIELDS, able_models
from endturn.http.state import ServerState
from endturn.params import ABOUT, MAX_LOGPROBS, GenerationParams

Bodies = Mapping[str, type[DialectModel]]

_REF = "#/components/schemas/{model}"
_JSON, _FORM = "application/json", "multipart/form-data"
_NO_MODEL = "No model on this server can answer this route."


def _describe_routes(app: FastAPI, json: Bodies, forms: Bodies) -> dict[str, Any]:
    bodies = {**json, **forms}
    document = copy.deepcopy(app.openapi())
    refs, definitions = models_json_schema(
        [(shape, "validation") for shape in bodies.values()], ref_template=_REF
    )
    schemas = definitions["$defs"]
    for path, shape in bodies.items():
        media_type = _FORM if path in forms else _JSON
        document["paths"][path]["post"]["requestBody"] = {
            "required": True,
            "content": {media_type: {"schema": refs[shape, "validation"]}},
        }
        properties = schemas[shape.__name__]["properties"]
        properties |= {name: {"description": "A label or hint."} for name in sorted(shape.HINTS)}
        if path in forms:
            _leave_blank(properties)
        if issubclass(shape, GenerationParams):
            _describe_parameters(properties, counts_logprobs=shape is CompletionBody)
            properties |= {alias: properties[name] for alias, name in shape.RENAMED.items()}
    for schema in schemas.values():
        if schema.get("additionalProperties") is True:  # We keep unknown fields only to name them.
            del schema["additionalProperties"]
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    return document


def serve_document(app: FastAPI, state: ServerState, json: Bodies, forms: Bodies) -> None:
    """Add `/openapi.json`, whose examples name the models that are working when it is read."""
    described = _describe_routes(app, json, forms)

    @app.get("/openapi.json", include_in_schema=False)
    def openapi(request: Request) -> Response:
        document = copy.deepcopy(described)
        if root := request.scope["root_path"].rstrip("/"):
            document["servers"] = [{"url": root}]
        for path, shape in {**json, **forms}.items():
            _add_examples(document, path, shape, state.models)
        return JSONResponse(document)


def _add_examples(
    document: dict[str, Any], path: str, shape: type[DialectModel], models: Models
) -> None:
    body = document["paths"][path]["post"]["requestBody"]
    names = []
    if issubclass(shape, Body) and shape is not BatchBody:  # A batch's lines name their models.
        names = able_models(path, shape, models)
        if not names:
            body["description"] = _NO_MODEL
    content = body["content"].get(_JSON)
    if content and names:
        content["examples"] = {name: {"value": {"model": name, **FIELDS[shape]}} for name in names}
    elif content:
        content["example"] = FIELDS[shape]
    elif names:  # Swagger UI fills a form from the examples of its fields.
        document["components"]["schemas"][shape.__name__]["properties"]["model"]["examples"] = names


def _leave_blank(properties: dict[str, Any]) -> None:
    """Keep Swagger UI from making up a value for a form's field. A blank one counts as unset."""
    for name, field in properties.items():
        if name != "file" and not field.get("default"):
            field["examples"] = [[] if field.get("type") == "array" else ""]


def _describe_parameters(properties: dict[str, Any], *, counts_logprobs: bool) -> None:
    if counts_logprobs:
        properties["logprobs"] = {"type": "integer", "minimum": 0, "maximum": MAX_LOGPROBS}
    for name, about in ABOUT.items():
        properties[name]["description"] = about.description
        for alias in about.aliases:
            properties[alias] = properties[name] | {"description": f"Another name for `{name}`."}
