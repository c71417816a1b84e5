"""Read JSON Schema as clients write it, from draft 4 to 2020-12."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jsonschema import Draft7Validator, validators
from jsonschema.exceptions import ValidationError, best_match

from endturn.core.concurrency import stop_if_abandoned
from endturn.core.errors import shorten
from endturn.model.formats.schemas import pointer_steps

KeyPath = tuple[str, ...]
"""The keys that lead from the top of a schema to a place in it."""

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
KEYWORDS_BY_TYPE: dict[str, tuple[str, ...]] = {
    "object": (
        "properties",
        "required",
        "additionalProperties",
        "unevaluatedProperties",
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
    ),
    "array": (
        "items",
        "prefixItems",
        "additionalItems",
        "unevaluatedItems",
        "minItems",
        "maxItems",
        "uniqueItems",
        "contains",
    ),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": (*BOUNDS, "multipleOf"),
    "integer": (*BOUNDS, "multipleOf"),
    "boolean": (),
    "null": (),
}
NEVER_ENFORCED = ("not", "if", "$dynamicRef", "$recursiveRef")
# The standard makes every other keyword an annotation.
_ASSERTIONS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", *NEVER_ENFORCED}.union(
    *KEYWORDS_BY_TYPE.values()
)

# Clients mix drafts whatever `$schema` says, so one metaschema accepts all of them.
_DRAFT_7 = Draft7Validator.META_SCHEMA["properties"]
_METASCHEMA = {
    "type": ["object", "boolean"],
    "definitions": Draft7Validator.META_SCHEMA["definitions"],
    "properties": {
        **{keyword: rule for keyword, rule in _DRAFT_7.items() if keyword in _ASSERTIONS},
        **dict.fromkeys(("definitions", "$defs", "dependentSchemas"), _DRAFT_7["definitions"]),
        **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), _DRAFT_7["not"]),
        "prefixItems": {"type": "array", "items": {"$ref": "#"}},
        "enum": {"type": "array"},
        "required": {"type": "array", "items": {"type": "string"}},
        "exclusiveMinimum": {"type": ["number", "boolean"]},
        "exclusiveMaximum": {"type": ["number", "boolean"]},
    },
}


def _check_keywords(
    validator: Any, rules: Mapping[str, Any], schema: Any, _: object
) -> Iterator[ValidationError]:
    """Apply the metaschema's `properties`, but treat a keyword set to null as absent."""
    stop_if_abandoned()
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if value is not None and keyword in rules:
            yield from validator.descend(value, rules[keyword], path=keyword)


_Checker = validators.extend(Draft7Validator, {"properties": _check_keywords})  # type: ignore[no-untyped-call]


class SchemaError(ValueError):
    """The schema cannot be used, and the message says why."""


@dataclass(frozen=True, slots=True)
class SchemaPart:
    """One of the schemas that a value must satisfy together, and where the caller wrote it."""

    path: KeyPath
    keywords: Mapping[str, Any]

    def child(self, *steps: str | int) -> "SchemaPart":
        schema: Any = self.keywords
        for step in steps:
            schema = schema[step]
        return read(schema, (*self.path, *map(str, steps)))

    def children(self, keyword: str) -> list["SchemaPart"]:
        return [self.child(keyword, i) for i in range(len(self.keywords.get(keyword, ())))]

    def without(self, *keywords: str) -> "SchemaPart":
        return SchemaPart(self.path, {k: v for k, v in self.keywords.items() if k not in keywords})


Parts = list[SchemaPart]


def check(schema: Any, path: KeyPath = ()) -> None:
    """Raise `SchemaError` unless the schema is valid in one of the drafts."""
    if error := best_match(_Checker(_METASCHEMA).iter_errors(schema)):
        where = ".".join(map(str, (*path, *error.absolute_path))) or "the top level"
        raise SchemaError(
            f"is not valid JSON Schema at {shorten(where, 200)}: {shorten(error.message, 200)}"
        )


def read(schema: Mapping[str, Any] | bool, path: KeyPath) -> SchemaPart:
    """Keep only a checked schema's assertions, and turn draft 4's exclusive flags into bounds."""
    if isinstance(schema, bool):
        return SchemaPart(path, {} if schema else {"enum": []})
    keywords = {
        key: value
        for key, value in schema.items()
        if key in _ASSERTIONS and (value is not None or key == "const")
    }
    for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(keywords.get(flag), bool) and keywords.pop(flag) and bound in keywords:
            keywords[flag] = keywords.pop(bound)
    return SchemaPart(path, keywords)


def follow(root: Mapping[str, Any], reference: str) -> SchemaPart | None:
    """Return the target of a `$ref`, or None unless it is a pointer into this document."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    path = tuple(pointer_steps(reference)[1:])
    target: Any = root
    try:
        for step in path:
            target = target[int(step) if isinstance(target, list) else step]
    except (LookupError, TypeError, ValueError):
        raise SchemaError(f"has a $ref to '{shorten(reference)}', which is not in it") from None
    if path and path[:-1] not in (("$defs",), ("definitions",)):
        check(target, path)  # It may be under a keyword that the metaschema does not check.
    return read(target, path)


def values(parts: Parts, keyword: str) -> list[Any]:
    return [part.keywords[keyword] for part in parts if keyword in part.keywords]


def subschemas(parts: Parts, keyword: str) -> Parts:
    return [part.child(keyword) for part in parts if keyword in part.keywords]


def paths(parts: Parts, *keywords: str) -> Iterator[KeyPath]:
    return ((*part.path, key) for part in parts for key in keywords if key in part.keywords)


def declared_types(parts: Parts) -> list[str]:
    """Return the types that every part admits."""
    types = list(KEYWORDS_BY_TYPE)
    for stated in values(parts, "type"):
        names = [stated] if isinstance(stated, str) else stated
        types = [t for t in types if t in names or (t == "integer" and "number" in names)]
    return types


def listed_values(parts: Parts) -> list[Any] | None:
    """Return the values of the first `const` or `enum`."""
    lists = [[value] for value in values(parts, "const")] + values(parts, "enum")
    return lists[0] if lists else None
