"""The rules about tools' schemas, which some templates take apart and choke on."""

import json
from collections.abc import Mapping
from typing import Any

from endturn.core.conversation import Tool
from endturn.model.chat.adapt.rules import AppliedRules, Rule

SCHEMA_RULES = frozenset({Rule.FILL_SCHEMAS, Rule.DEFAULTS_AS_TEXT, Rule.TYPES_AS_ANY_OF})
_USUAL_KEYS: dict[str, dict[str, Any]] = {
    "object": {"properties": {}, "required": []},
    "array": {"items": {}},
}


def write_tool(tool: Tool, edits: AppliedRules) -> dict[str, Any]:
    """Only the prompt changes. A grammar is built from the schema as it was sent."""
    if not SCHEMA_RULES.isdisjoint(edits.rules):
        tool = tool._replace(parameters=_reshape(tool.schema, tool.path, edits))
    return tool.as_dict()


def _reshape(given: Any, path: str, edits: AppliedRules, *, is_property: bool = False) -> Any:
    if not isinstance(given, Mapping):
        return given
    schema, kind = dict(given), given.get("type")
    if isinstance(properties := schema.get("properties"), Mapping):
        schema["properties"] = {
            name: _reshape(each, path, edits, is_property=True) for name, each in properties.items()
        }
    if "items" in schema:
        schema["items"] = _reshape(schema["items"], path, edits)
    for key in ("anyOf", "oneOf"):
        if isinstance(options := schema.get(key), list):
            schema[key] = [_reshape(option, path, edits) for option in options]

    if isinstance(kind, list) and "anyOf" not in schema and edits.use(Rule.TYPES_AS_ANY_OF, path):
        schema["anyOf"] = [{"type": each} for each in schema.pop("type")]
    is_choice = "enum" in schema or "oneOf" in schema
    has_bare_default = is_choice and not isinstance(schema.get("default", ""), str)
    if has_bare_default and edits.use(Rule.DEFAULTS_AS_TEXT, path):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    usual = _USUAL_KEYS.get(str(kind), {}) | ({"description": ""} if is_property else {})
    if usual.keys() - schema.keys() and edits.use(Rule.FILL_SCHEMAS, path):
        schema |= usual | schema
    return schema
