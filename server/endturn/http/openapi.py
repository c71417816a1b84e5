"""Serve the OpenAPI document, with the real request schemas and an example of each.

Our routes read their own bodies, so FastAPI does not know their shapes.
"""

import copy
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic.json_schema import models_json_schema

from endturn.backends.base import Tokenizes
from endturn.backends.examples import FIRST_FIELDS, FIRST_PROMPT, takes_chats
from endturn.backends.models import Models, ServedModel
from endturn.backends.remote import RemoteBackend
from endturn.core.params import PARAM_INFO, GenerationParams
from endturn.dialects.adapters import AdapterBody, LoadAdapterBody, UnloadAdapterBody
from endturn.dialects.base import Body
from endturn.dialects.batches import BatchBody, FileBody
from endturn.dialects.chat.body import ChatBatchBody, ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.pooling import EmbeddingBody, RerankBody, ScoreBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.responses.compact import CompactBody
from endturn.dialects.tokens import DetokenizeBody, TokenizeBody
from endturn.dialects.unknown_fields import DialectModel
from endturn.http.context import context_of
from endturn.http.routes.table import AUDIO, DIALECTS, QUERIES
from endturn.http.state import ServerState

_CHAT, _PAIRS = FIRST_FIELDS["generate"], FIRST_FIELDS["score"]

_EXAMPLES: Mapping[type[DialectModel], dict[str, Any]] = {
    ChatBody: {**_CHAT, "max_tokens": 256},
    ChatBatchBody: {"messages": [_CHAT["messages"]] * 2, "max_tokens": 256},
    MessagesBody: {**_CHAT, "max_tokens": 256},
    ResponsesBody: {"input": "Hello!", "max_output_tokens": 256},
    CompactBody: {"input": "We launch on Tuesday.", "max_output_tokens": 256},
    CompletionBody: {**FIRST_PROMPT, "max_tokens": 32},
    EmbeddingBody: FIRST_FIELDS["embed"],
    RerankBody: _PAIRS,
    ScoreBody: {"queries": _PAIRS["query"], "documents": _PAIRS["documents"]},
    TokenizeBody: FIRST_PROMPT,
    DetokenizeBody: {"tokens": [100, 101, 102]},
    BatchBody: {"input_file_id": "file-...", "endpoint": "/v1/chat/completions"},
    LoadAdapterBody: {"lora_name": "my-adapter", "lora_path": "my-adapter"},
    UnloadAdapterBody: {"lora_name": "my-adapter"},
}
"""The example of each JSON body, without its `model`."""

_NEED_A_TOKENIZER = (
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
)

_FORMS: Mapping[str, type[DialectModel]] = {**AUDIO, "/v1/files": FileBody}
_BODIES: Mapping[str, type[DialectModel]] = {
    "/v1/load_lora_adapter": LoadAdapterBody,
    "/v1/unload_lora_adapter": UnloadAdapterBody,
    **DIALECTS,
    **{path: shape for path, (shape, _) in QUERIES.items()},
    "/v1/batches": BatchBody,
    **_FORMS,
}

_REF = "#/components/schemas/{model}"
_JSON, _FORM = "application/json", "multipart/form-data"
_NO_MODEL = "No model on this server can answer this route."


def serve_document(app: FastAPI, state: ServerState) -> None:
    """Add `/openapi.json`, whose examples name the models that are working when it is read."""
    described = _describe_routes(app)
    app.openapi = lambda: described  # type: ignore[method-assign]

    @app.get("/openapi.json", include_in_schema=False)
    def openapi(request: Request) -> Response:
        document, models = copy.deepcopy(described), state.models_for(context_of(request.scope))
        if root := request.scope["root_path"].rstrip("/"):
            document["servers"] = [{"url": root}]
        for path, shape in _BODIES.items():
            _add_examples(document, path, shape, models)
        return JSONResponse(document)


def _describe_routes(app: FastAPI) -> dict[str, Any]:
    """Return FastAPI's document, with each route's request schema added."""
    document = app.openapi()
    refs, definitions = models_json_schema(
        [(shape, "validation") for shape in _BODIES.values()], ref_template=_REF
    )
    schemas = definitions["$defs"]
    for path, shape in _BODIES.items():
        media_type = _FORM if path in _FORMS else _JSON
        document["paths"][path]["post"]["requestBody"] = {
            "required": True,
            "content": {media_type: {"schema": refs[shape, "validation"]}},
        }
        properties = schemas[shape.__name__]["properties"]
        properties |= {name: {"description": "A label or hint."} for name in sorted(shape.HINTS)}
        if path in _FORMS:
            _leave_blank(properties)
        if issubclass(shape, GenerationParams):
            _describe_parameters(properties, counts_logprobs=shape is CompletionBody)
            properties |= {alias: properties[name] for alias, name in shape.RENAMED.items()}
    for schema in schemas.values():
        if schema.get("additionalProperties") is True:  # We keep unknown fields only to name them.
            del schema["additionalProperties"]
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    return document


def _add_examples(
    document: dict[str, Any], path: str, shape: type[DialectModel], models: Models
) -> None:
    body = document["paths"][path]["post"]["requestBody"]
    names = []
    if issubclass(shape, Body) and shape is not BatchBody:  # A batch's lines name their models.
        able = [model for model in models if _can_answer(model, path, shape)]
        able.sort(key=lambda model: model.backend.task != shape.TASK)  # The best suited go first.
        names = [models.names_of(model)[0] for model in able]
        if not names:
            body["description"] = _NO_MODEL
    content = body["content"].get(_JSON)
    if content and names:
        content["examples"] = {
            name: {"value": {"model": name, **_EXAMPLES[shape]}} for name in names
        }
    elif content:
        content["example"] = _EXAMPLES[shape]
    elif names:  # Swagger UI fills a form from the examples of its fields.
        document["components"]["schemas"][shape.__name__]["properties"]["model"]["examples"] = names


def _can_answer(model: ServedModel, path: str, shape: type[Body]) -> bool:
    backend = model.backend
    if model.failure or not model.can(shape.TASK):
        return False
    if issubclass(shape, AdapterBody):
        return model.adapter_folder is not None
    tokenizes = isinstance(backend, Tokenizes) if model.is_loaded else backend.task != "transcribe"
    if path in _NEED_A_TOKENIZER and not tokenizes:
        return False
    if shape is CompletionBody:
        return not isinstance(backend, RemoteBackend) or backend.engine.takes_prompts
    return shape.TASK != "generate" or takes_chats(backend)


def _leave_blank(properties: dict[str, Any]) -> None:
    """Keep Swagger UI from making up a value for a form's field. A blank one counts as unset."""
    for name, field in properties.items():
        if name != "file" and not field.get("default"):
            field["examples"] = [[] if field.get("type") == "array" else ""]


def _describe_parameters(properties: dict[str, Any], *, counts_logprobs: bool) -> None:
    if counts_logprobs:
        properties["logprobs"] = {"type": "integer", "minimum": -1}
    for name, about in PARAM_INFO.items():
        properties[name]["description"] = about.description
        for alias in about.aliases:
            properties[alias] = properties[name] | {"description": f"Another name for `{name}`."}
