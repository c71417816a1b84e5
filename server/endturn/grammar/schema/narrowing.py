"""Rewrite a JSON Schema into the subset that xgrammar enforces, and name what is left out.

xgrammar skips what it does not understand, so it is given only combinations of keywords that it is
known to honour. The result may admit fewer values than the original, never more.
"""

import hashlib
import itertools
import json
import threading
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache, cached

from endturn.core.concurrency import stop_if_abandoned
from endturn.core.errors import RequestError
from endturn.grammar.patterns import fits_json_string
from endturn.grammar.schema import drafts, scalars
from endturn.grammar.schema.drafts import KeyPath, Parts, SchemaError, paths, subschemas, values
from endturn.grammar.schema.scalars import Narrowed, Schema

_CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 512
# Unions multiply when they are combined, so a small schema can stand for a huge one.
_MAX_STEPS = 200_000
# xgrammar treats two schemas as equal if they differ only under these keys, even where the key is
# a property's name. `_distinct` adds a key that tells such schemas apart.
_ANNOTATION_NAMES = {
    *("title", "description", "default", "examples", "deprecated"),
    *("readOnly", "writeOnly", "$comment", "$schema"),
}


def enforceable(schema: Mapping[str, Any], param: str) -> tuple[dict[str, Any], list[str]]:
    """Return the schema to give xgrammar, and the path of each keyword that is not enforced."""
    narrower = _Narrower(schema)
    try:
        drafts.check(schema)
        narrowed = narrower.narrow([drafts.read(schema, ())])
        if narrowed is None:
            raise SchemaError("admits no value")
    except SchemaError as error:
        raise RequestError(param, f"the schema {error}.", code="invalid_schema") from None
    except (RecursionError, ArithmeticError, ValueError):
        reason = "the schema is nested too deeply, or holds a number that is not finite."
        raise RequestError(param, reason, code="invalid_schema") from None
    definitions = narrower.definitions
    if "$ref" in narrowed:  # Markup tool formats need the object itself at the top level.
        narrowed = definitions[narrowed["$ref"].rpartition("/")[2]]
    left_out = [".".join(path) for path in dict.fromkeys(narrower.left_out)]
    return {**narrowed, "$defs": definitions} if definitions else narrowed, left_out


def read_schema(
    schema: Mapping[str, Any], param: str, cache_scope: str = ""
) -> tuple[dict[str, Any], list[str], int]:
    """Return the result of `enforceable` and its size, which may be far above the schema's own."""
    usable, left_out = json.loads(text := _as_text(schema, param, cache_scope))
    return usable, left_out, len(text)


# An agent sends its tools with every turn, so the results are cached. The cache holds text, since
# text has a known size and no request can modify it.
@cached(
    LRUCache(_CACHE_BYTES, lambda text: len(text) + _ENTRY_BYTES),
    key=lambda schema, _, scope: (scope, hashlib.sha256(json.dumps(schema).encode()).digest()),
    lock=threading.Lock(),
)
def _as_text(schema: Mapping[str, Any], param: str, cache_scope: str) -> str:
    return json.dumps(enforceable(schema, param))


class _Narrower:
    """Narrows one schema, and collects its definitions and the paths that it leaves out."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self.definitions: dict[str, Schema] = {}
        self.left_out: list[KeyPath] = []
        self._root = root
        self._references: dict[object, Schema | None] = {}
        self._targets: dict[str, drafts.SchemaPart | None] = {}
        self._steps = 0

    def narrow(self, parts: Parts) -> Schema | None:
        """Return one schema for the values that satisfy all the parts, or None if none do."""
        flat = self._flatten(parts)
        if not flat or not values(parts, "$ref") + values(parts, "allOf"):
            return self._narrow_flat(flat)
        # The target of a reference becomes a named definition, so that recursion ends.
        key = tuple((part.path, *part.keywords) for part in flat)
        if key not in self._references:
            name = f"d{len(self._references)}"
            self._references[key] = reference = {"$ref": f"#/$defs/{name}"}
            if (narrowed := self._narrow_flat(flat)) is None:
                self._references[key] = None
            self.definitions[name] = reference if narrowed is None else narrowed
        return self._references[key]

    def _flatten(self, parts: Parts, inside: tuple[KeyPath, ...] = ()) -> Parts:
        """Replace each `allOf` and `$ref` by the parts that it stands for."""
        self._spend(1 + len(parts))
        flat = []
        for part in parts:
            if part.path in inside:
                raise SchemaError("refers to itself without describing a value")
            flat.append(part.without("allOf", "$ref"))
            if nested := self._target(part) + part.children("allOf"):
                flat += self._flatten(nested, (*inside, part.path))
        return list({(p.path, *p.keywords): p for p in flat if p.keywords}.values())

    def _target(self, part: drafts.SchemaPart) -> Parts:
        if (reference := part.keywords.get("$ref")) is None:
            return []
        if reference not in self._targets:
            self._targets[reference] = drafts.follow(self._root, reference)
        if target := self._targets[reference]:
            return [target]
        self.left_out += paths([part], "$ref")
        return []

    def _spend(self, steps: int) -> None:
        stop_if_abandoned()
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise SchemaError("is too large once its unions and references are expanded")

    def _narrow_flat(self, parts: Parts) -> Schema | None:
        for part, keyword in itertools.product(parts, ("anyOf", "oneOf")):
            if keyword in part.keywords:
                rest = [p.without(keyword) if p is part else p for p in parts]
                branches = part.children(keyword)
                if keyword == "oneOf" and not self._are_exclusive(rest, branches):
                    self.left_out += paths([part], keyword)
                return _any_of([self.narrow([*rest, branch]) for branch in branches])

        self.left_out += paths(parts, *drafts.NEVER_ENFORCED)
        if (options := drafts.listed_values(parts)) is not None:
            self._spend(len(options))
            schema = self._keep(scalars.narrow_enum(options, parts))
            nested = any(isinstance(option, dict | list) for option in options)
            return self._distinct(schema) if schema and nested else schema
        if (types := _likely_types(parts)) is None:
            return {}
        return _any_of([self._narrow_type(name, parts) for name in types])

    def _narrow_type(self, name: str, parts: Parts) -> Schema | None:
        match name:
            case "object":
                return self._narrow_object(parts)
            case "array":
                return self._narrow_array(parts)
            case "string":
                return self._keep(scalars.narrow_string(parts))
            case "number":
                return self._keep(scalars.narrow_number(parts))
            case "integer":
                return self._keep(scalars.narrow_integer(parts))
        return {"type": name}

    def _keep(self, narrowed: Narrowed) -> Schema | None:
        self.left_out += narrowed[1]
        return narrowed[0]

    def _distinct(self, schema: Schema) -> Schema:
        self._spend(1)
        return {**schema, "x-distinct": self._steps}

    def _narrow_array(self, parts: Parts) -> Schema | None:
        layouts = [_array_layout(part) for part in parts]
        if (size := scalars.size_range(parts, "minItems", "maxItems")) is None:
            return None
        low, high = size.get("minItems", 0), size.get("maxItems")
        prefix: list[Schema] = []
        length = max(len(first) for first, _ in layouts)
        for i in range(length if high is None else min(length, high)):
            item = self.narrow([p for first, rest in layouts for p in first[i : i + 1] or rest])
            if item is None:
                break
            prefix.append(item)
        others = [part for _, rest in layouts for part in rest]
        is_open = len(prefix) == length and (others or not prefix or low > length)
        items = self.narrow(others) if is_open else None
        if items is None and low > len(prefix):
            return None
        self.left_out += paths(parts, "contains", "unevaluatedItems")
        if high is None or high > 1:
            unique = [part for part in parts if part.keywords.get("uniqueItems")]
            self.left_out += paths(unique, "uniqueItems")
        schema = {"type": "array", "items": False if items is None else items, **size}
        return {**schema, "prefixItems": prefix} if prefix else schema

    def _narrow_object(self, parts: Parts) -> Schema | None:
        self.left_out += paths(parts, "dependencies", "dependentRequired", "dependentSchemas")
        if len(parts) > 1:
            self.left_out += paths(parts, "unevaluatedProperties")
        required = dict.fromkeys(itertools.chain(*values(parts, "required")))
        names = dict.fromkeys(itertools.chain(*values(parts, "properties"), required))
        narrowed = {name: self.narrow(_property_parts(parts, name)) for name in names}
        properties = {name: schema for name, schema in narrowed.items() if schema is not None}
        size = scalars.size_range(parts, "minProperties", "maxProperties")
        if size is None or not required.keys() <= properties.keys():
            return None
        if size.get("maxProperties", len(required)) < len(required):
            return None

        # A schema that lists properties and says nothing of others allows only those listed.
        others = [other for part in parts for other in _other_properties(part)]
        low = size.get("minProperties", 0)
        is_open = others or not values(parts, "properties") or low > len(properties)
        extra = self.narrow(others) if is_open and len(properties) == len(names) else None
        if names:
            self.left_out += paths(parts, "patternProperties")
            self.left_out += [part.path for part in self._name_rules(parts)]
            schema: Schema = {"properties": properties, "required": list(required)}
            schema["additionalProperties"] = False if extra is None else extra
        else:
            schema = self._narrow_map(parts, extra)
        if schema.get("additionalProperties") is False:
            if low > len(properties):
                return None
        elif low > max(len(required), 1):  # A model could write an additional key twice.
            self.left_out += paths(parts, "minProperties")
            size["minProperties"] = 1
        result = {"type": "object", **schema, **size}
        return self._distinct(result) if _ANNOTATION_NAMES & names.keys() else result

    def _narrow_map(self, parts: Parts, extra: Schema | None) -> Schema:
        """Narrow an object with no named properties. xgrammar applies only one rule to its keys."""
        name_rules = self._name_rules(parts)
        patterns = list(itertools.chain(*values(parts, "patternProperties")))
        if len(patterns) == len(parts) == 1 and not name_rules and fits_json_string(patterns[0]):
            value = self.narrow([parts[0].child("patternProperties", patterns[0])])
            if value is None:
                return {"additionalProperties": False}
            return {"patternProperties": {patterns[0]: value}}
        self.left_out += paths(parts, "patternProperties")
        keys = self._narrow_flat(
            [*self._flatten(name_rules), drafts.SchemaPart((), {"type": "string"})]
        )
        if extra is None or keys is None:
            return {"additionalProperties": False}
        if "anyOf" in keys or "$ref" in keys:
            self.left_out += [part.path for part in name_rules]
        elif name_rules:
            return {"additionalProperties": extra, "propertyNames": keys}
        return {"additionalProperties": extra}

    def _name_rules(self, parts: Parts) -> Parts:
        rules = subschemas(parts, "propertyNames")
        return [rule for rule in rules if rule.keywords not in ({}, {"type": "string"})]

    def _are_exclusive(self, shared: Parts, branches: Parts) -> bool:
        """Whether no value can fit two branches, so that `oneOf` means `anyOf`."""
        self._spend(len(branches) ** 2 // 8)
        flat = [self._flatten([*shared, branch]) for branch in branches]
        tagged = [(parts, self._discriminators(parts)) for parts in flat]
        return all(
            _are_disjoint(a, b, tags_a, tags_b)
            for (a, tags_a), (b, tags_b) in itertools.combinations(tagged, 2)
        )

    def _discriminators(self, parts: Parts) -> dict[str, list[Any]]:
        """Return the required properties that take listed values, as in a discriminated union."""
        listed = {
            name: drafts.listed_values(self._flatten(_property_parts(parts, name)))
            for name in itertools.chain(*values(parts, "required"))
        }
        return {name: options for name, options in listed.items() if options is not None}


def _are_disjoint(
    a: Parts, b: Parts, tags_a: dict[str, list[Any]], tags_b: dict[str, list[Any]]
) -> bool:
    common_types = drafts.declared_types(a + b)
    pairs = [(drafts.listed_values(a), drafts.listed_values(b))]
    if common_types == ["object"]:
        pairs += [(options, tags_b.get(name)) for name, options in tags_a.items()]
    return not common_types or any(
        left is not None and right is not None and not any(value in right for value in left)
        for left, right in pairs
    )


def _likely_types(parts: Parts) -> list[str] | None:
    """Return the types to allow, or None for any. Without `type`, the keywords imply them."""
    types = drafts.declared_types(parts)
    if not values(parts, "type"):
        types = [name for name in types if any(paths(parts, *drafts.KEYWORDS_BY_TYPE[name]))]
        if not types:
            return None
    return [name for name in types if name != "integer" or "number" not in types]


def _any_of(options: list[Schema | None]) -> Schema | None:
    possible = [option for option in options if option is not None]
    if len(possible) > 1 and all(option.keys() == {"enum"} for option in possible):
        return {"enum": [value for option in possible for value in option["enum"]]}
    return {"anyOf": possible} if len(possible) > 1 else next(iter(possible), None)


def _array_layout(part: drafts.SchemaPart) -> tuple[Parts, Parts]:
    """Return the schemas of the first items, and of the rest."""
    if isinstance(part.keywords.get("items"), list):
        return part.children("items"), subschemas([part], "additionalItems")
    return part.children("prefixItems"), subschemas([part], "items")


def _property_parts(parts: Parts, name: str) -> Parts:
    found = []
    for part in parts:
        if name in part.keywords.get("properties", ()):
            found.append(part.child("properties", name))
        elif "patternProperties" not in part.keywords:
            found += _other_properties(part) if len(parts) == 1 else _additional(part)
    return found


def _other_properties(part: drafts.SchemaPart) -> Parts:
    return _additional(part) or subschemas([part], "unevaluatedProperties")


def _additional(part: drafts.SchemaPart) -> Parts:
    return subschemas([part], "additionalProperties")
