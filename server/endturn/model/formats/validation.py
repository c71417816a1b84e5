"""Check a value against a caller's JSON Schema, quickly enough for the event loop.

The jsonschema package has no bound on its work, and runs a caller's patterns on an engine that
backtracks. Here the steps are counted, and patterns take linear time.
"""

import json
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from endturn.model.formats.schemas import Schema, resolve

_MAX_STEPS = 50_000
_STEPS_OF_A_PATTERN = 2_000
_KINDS: dict[type, str] = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}
_TYPES = {*_KINDS.values(), "integer"}
_ANY_KIND = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_BY_KIND = {
    "object": {
        *("properties", "patternProperties", "additionalProperties", "propertyNames", "required"),
        *("minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
    "array": {"items", "prefixItems", "contains", "uniqueItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_KEYWORDS = {kind: _ANY_KIND | _BY_KIND.get(kind, set()) for kind in _KINDS.values()}
_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
UNDECIDABLE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
"""What the functions here raise if a schema is malformed or takes too long."""


def fits(value: Any, schema: Any, root: Schema) -> bool:
    """Whether the value fits a part of the `root` schema. It does if that cannot be decided."""
    try:
        return _Validator(root).fits(value, schema)
    except UNDECIDABLE:
        return True


def kind_of(value: Any) -> str:
    """Return a value's JSON type, in which an integer is a number."""
    return _KINDS[type(value)]


def assertions(schema: Schema, kind: str) -> set[str]:
    """Return the keywords of a schema that say something about values of this kind."""
    return schema.keys() & _KEYWORDS[kind]


def admits(schema: Schema, kind: str) -> bool:
    """Whether a schema's own `type`, `enum` and `const` allow some value of this kind."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if listed is not None and kind not in map(kind_of, listed):
        return False
    types = _types(schema)
    return kind in types or (kind == "number" and "integer" in types)


def sole_branch(schema: Any, kind: str, root: Schema) -> Schema | None:
    """Follow references and unions to the one schema that governs values of this kind, if any."""
    if not isinstance(schema, dict):
        return {} if schema is True else None
    keywords = assertions(schema, kind)
    if keywords == {"$ref"}:
        return sole_branch(resolve(schema["$ref"], root), kind, root)
    if keywords in ({"anyOf"}, {"oneOf"}) or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
        possible = [each for each in schema[keywords.pop()] if admits(_target(each, root), kind)]
        return sole_branch(possible[0], kind, root) if len(possible) == 1 else None
    return schema if admits(schema, kind) else None


def _target(schema: Schema, root: Schema) -> Schema:
    return resolve(schema["$ref"], root) if "$ref" in schema else schema


def _types(schema: Schema) -> set[str]:
    stated = schema.get("type") or _TYPES
    types = {stated} if isinstance(stated, str) else set(stated)
    if not types <= _TYPES:  # A type such as "float" or "any" is not the model's fault.
        return _TYPES
    return types | {"null"} if schema.get("nullable") else types


class _Validator:
    """Applies the keywords of drafts 4 to 2020-12, which clients mix, but not `format`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0
        self._patterns: dict[str, SchemaValidator] = {}

    def fits(self, value: Any, schema: Any) -> bool:
        self._spend(1)
        if not isinstance(schema, dict):
            return schema is not False
        for keyword in assertions(schema, kind_of(value)):
            rule = schema[keyword]
            if (rule is not None or keyword == "const") and not self._obeys(value, keyword, schema):
                return False
        return True

    def _obeys(self, value: Any, keyword: str, schema: Schema) -> bool:
        rule, fits = schema[keyword], self.fits
        match keyword:
            case "type":
                kind, types = kind_of(value), _types(schema)
                return kind in types or (kind == "number" and "integer" in types and value % 1 == 0)
            case "enum" | "const":
                listed = rule if keyword == "enum" else [rule]
                self._spend(len(listed) // 64)
                return any(_canonical(v) == _canonical(value) for v in listed if v == value)
            case "$ref":
                return fits(value, resolve(rule, self._root))
            case "allOf":
                return all(fits(value, each) for each in rule)
            case "anyOf":
                return any(fits(value, each) for each in rule)
            case "oneOf":
                return sum(fits(value, each) for each in rule) == 1
            case "not":
                return not fits(value, rule)
            case "if":
                return fits(value, schema.get("then" if fits(value, rule) else "else"))
            case "minLength" | "minItems" | "minProperties":
                return bool(len(value) >= rule)
            case "maxLength" | "maxItems" | "maxProperties":
                return bool(len(value) <= rule)
            case "pattern":
                return self._search(rule, value)
        if isinstance(value, dict | list):
            self._spend(len(value))
            return self._container_obeys(value, keyword, schema)
        return _number_obeys(value, keyword, schema)

    def _container_obeys(self, value: Any, keyword: str, schema: Schema) -> bool:
        rule, fits = schema[keyword], self.fits
        match keyword:
            case "required":
                self._spend(len(rule) // 64)
                return all(key in value for key in rule)
            case "properties":
                return all(fits(member, rule.get(key)) for key, member in value.items())
            case "patternProperties":
                pairs = ((key, p) for p in rule for key in value if self._search(p, key))
                return all(fits(value[key], rule[pattern]) for key, pattern in pairs)
            case "additionalProperties":
                listed, patterns = schema.get("properties") or (), schema.get("patternProperties")
                return all(
                    fits(member, rule)
                    for key, member in value.items()
                    if key not in listed and not any(self._search(p, key) for p in patterns or ())
                )
            case "propertyNames":
                return all(fits(key, rule) for key in value)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                needs = (rule[key] for key in value if key in rule)
                return all(fits(value, {"required": n} if type(n) is list else n) for n in needs)
            case "contains":
                count = sum(fits(item, rule) for item in value)
                return bool(
                    schema.get("minContains", 1) <= count <= schema.get("maxContains", count)
                )
            case "uniqueItems":
                self._spend(len(items := _canonical(value)) // 64 if rule else 0)
                return not rule or len(set(map(json.dumps, json.loads(items)))) == len(value)
            case "prefixItems":
                return all(map(fits, value, rule))
        if isinstance(rule, list):  # Before draft 2020-12, `items` could describe a tuple.
            rest = (fits(item, schema.get("additionalItems")) for item in value[len(rule) :])
            return all(map(fits, value, rule)) and all(rest)
        return all(fits(item, rule) for item in value[len(schema.get("prefixItems") or ()) :])

    def _search(self, pattern: str, text: str) -> bool:
        self._spend(1 + len(text) // 64)
        if pattern not in self._patterns:
            self._spend(_STEPS_OF_A_PATTERN)
            try:
                compiled = core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
                self._patterns[pattern] = SchemaValidator(compiled)
            except SchemaError:
                raise ValueError("the pattern needs backtracking") from None
        return self._patterns[pattern].isinstance_python(text)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError("the schema takes too many steps")


def _number_obeys(value: float, keyword: str, schema: Schema) -> bool:
    rule = schema[keyword]
    if keyword == "multipleOf":  # As binary fractions, 0.3 is no multiple of 0.1.
        return Fraction(str(value)) % Fraction(str(rule)) == 0
    if isinstance(rule, bool):  # In draft 4, this flag makes the other bound exclusive.
        return not rule or value != schema.get(keyword.removeprefix("exclusive").lower())
    return _BOUNDS[keyword](value, rule)


def _canonical(value: Any) -> str:
    """Return a text that two values share if JSON Schema calls them equal. True is not 1."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_simplest), sort_keys=True)


def _simplest(digits: str) -> float:
    number = float(digits)
    return int(number) if number.is_integer() else number
