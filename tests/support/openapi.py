"""Validate replies against OpenAI's own description of its API."""

import functools
import json

from jsonschema import Draft202012Validator

from tests.support.shared import SHARED


def _allow_null(node):
    """The file mixes in OpenAPI 3.0's `nullable`, which JSON Schema lacks."""
    if isinstance(node, list):
        return [_allow_null(item) for item in node]
    if not isinstance(node, dict):
        return node
    rest = {k: _allow_null(v) for k, v in node.items() if (k, v) != ("nullable", True)}
    return {"anyOf": [rest, {"type": "null"}]} if node.get("nullable") is True else rest


@functools.cache
def _components():
    components = _allow_null(
        json.loads((SHARED / "openai/openapi.json").read_bytes())["components"]
    )
    schemas = components["schemas"]
    # It has no schema for a streamed text completion, whose finish_reason starts as null.
    chunk = schemas["CompletionChunk"] = json.loads(json.dumps(schemas["CreateCompletionResponse"]))
    choice = chunk["properties"]["choices"]["items"]["properties"]
    choice["finish_reason"] = {"anyOf": [choice["finish_reason"], {"type": "null"}]}
    return components


def violations(name, value):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
    return [
        f"{e.json_path}: {e.message[:300]}" for e in Draft202012Validator(schema).iter_errors(value)
    ]
