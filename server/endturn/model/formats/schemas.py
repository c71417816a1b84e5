"""Use a tool's schema to give a type to a value that the model wrote as bare text."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_MEMBER = re.compile(r'\s*[{,]\s*("(?:\\.|[^"\\])*+")\s*:\s*')
PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_KINDS = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}
# Tools that were written by hand often name their types as Python does.
_TYPE_NAMES = {word: name for kind, name in _TYPES.items() for word in (name, kind.__name__)}
_COMBINATORS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
_STRING_KEYWORDS = frozenset(("pattern", "format", "minLength", "maxLength"))
_MALFORMED = (AttributeError, TypeError, ValueError, LookupError, RecursionError)
_MAX_STEPS = 20_000
_MAX_PATTERNS = 16


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def as_json(text: str) -> str | None:
    """Return the text if it is exactly one JSON value."""
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return text.strip()


def as_literal(text: str) -> str | None:
    """Return the JSON for a text that is one JSON or Python literal, or else None."""
    try:
        return as_json(text) or json.dumps(
            ast.literal_eval(text), ensure_ascii=False, allow_nan=False
        )
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def quoted(text: str) -> str:
    return _ENCODER.encode(text)


def retyped(arguments: str, schema: Schema) -> str:
    """Quote or unquote each value in an external parser's arguments, to match the schema."""
    if not (as_json(arguments) or "").startswith("{"):
        raise ValueError("the arguments are not a JSON object")
    members = dict(_members(arguments))
    for key, value in members.items():
        members[key] = _retyped(value, options_of(key, [schema], schema))
    return "{" + ", ".join(f"{quoted(key)}: {value}" for key, value in members.items()) + "}"


def _members(text: str) -> Iterator[tuple[str, str]]:
    """Yield an object's keys with the source text of each value, so that no number loses digits."""
    at = 0
    while key := _MEMBER.match(text, at):
        at = _DECODER.raw_decode(text, key.end())[1]
        yield json.loads(key[1]), text[key.end() : at]


def _retyped(value: str, options: list[Schema]) -> str:
    if not value.startswith('"'):
        return value if allows(options, value) else typed(value, options)
    text = json.loads(value)
    if not allows(options, value):
        return typed(text, options)
    # The grammars of external parsers allow whitespace around a value, and the parsers keep it.
    listed = listed_values(options)
    return quoted(text.strip()) if text not in listed and text.strip() in listed else value


def typed(value: str, options: list[Schema]) -> str:
    """Convert bare text to JSON of a type that the schema's alternatives allow.

    Where a string is allowed too, the text stays one unless the conversion loses nothing.
    """
    types, word = types_of(options), value.strip()
    if value in listed_values(options):
        return quoted(value)
    if types.isdisjoint(("string", "other")):
        literal = as_json(word.lower() if word.isalpha() else word) or as_literal(word)
        return (
            literal
            if literal and (literal[0] == '"' or allows(options, literal))
            else quoted(value)
        )
    literal = as_json(PYTHON_WORDS.get(word, word))
    if literal == "null" and "null" in types:
        return literal
    if literal is None or is_plain_text(options) or not allows(options, literal):
        return quoted(value)
    if literal[0] in '"{[':
        return literal
    is_text = all("type" not in option and option.keys() & _STRING_KEYWORDS for option in options)
    return quoted(value) if is_text or not _survives(literal, types) else literal


def _survives(scalar: str, types: set[str]) -> bool:
    """Whether a client that parses this JSON gets a value that is written the same way."""
    if scalar[0] in _KINDS or (scalar.lstrip("-").isdecimal() and scalar != "-0"):
        return True
    return repr(float(scalar)) == scalar and not types.isdisjoint(("number", "other"))


def literal_kind(literal: str) -> str:
    """Return the type of the JSON value that starts with this text. An integer is a number."""
    return _KINDS.get(literal[0], "number")


def allows(options: list[Schema], literal: str) -> bool:
    """Whether any alternative takes the type of this JSON value. An integer is any number here."""
    kinds = [_KINDS[literal[0]]] if literal[0] in _KINDS else ["number", "integer"]
    return not types_of(options).isdisjoint((*kinds, "other"))


def is_plain_text(options: list[Schema]) -> bool:
    """Whether a value can only be null or a free-form string, and so needs no quotes."""
    shaped = any("pattern" in option or "format" in option for option in options)
    return not shaped and types_of(options) <= {"string", "null"}


def listed_values(options: list[Schema]) -> list[Any]:
    return [v for o in options for v in ([o["const"]] if "const" in o else o.get("enum") or ())]


def types_of(options: list[Schema]) -> set[str]:
    """Return JSON Schema's names for the types allowed, and "other" where none is stated."""
    types: set[str] = set()
    for option in options:
        if listed := listed_values([option]):
            types |= {_TYPES.get(type(value), "other") for value in listed}
        else:
            types |= _stated_types(option)
    return types


def _stated_types(option: Schema) -> set[str]:
    stated = option.get("type", "other")
    names = [stated] if isinstance(stated, str) else list(stated)
    return {_TYPE_NAMES.get(name, "other") for name in names + ["null"] * _is_nullable(option)}


def _is_nullable(option: Schema) -> bool:
    return option.get("nullable") is True


def declared_keys(parents: list[Schema], root: Schema) -> dict[str, bool]:
    """Return the names that an object's schemas list, and whether all of them require each."""
    try:
        options = alternatives({"anyOf": parents}, root)
        required = set.intersection(*(set(option.get("required", ())) for option in options))
        return {key: key in required for o in options for key in o.get("properties", {})}
    except _MALFORMED:
        return {}


def options_of(key: str, parents: list[Schema], root: Schema) -> list[Schema]:
    """Return the alternatives of a member's schema, or `[{}]` if it is missing or malformed.

    The key of a list's item is its index, or "" for any item.
    """
    try:
        expander, patterns = _Expander(root), iter(range(_MAX_PATTERNS))
        found = [
            member
            for parent in expander.expand({"anyOf": parents})
            for member in _member_schemas(key, parent, patterns)
        ]
        options = expander.expand({"anyOf": found}) if found else []
        types_of(options)
    except _MALFORMED:
        options = []
    return options or [{}]


def _member_schemas(key: str, parent: Schema, patterns: Iterator[int]) -> list[Any]:
    """Return the schemas that a member may have. Each pattern that is tried uses up `patterns`."""
    named, items = parent.get("properties") or {}, parent.get("items")
    if key not in named and (items is not None or "prefixItems" in parent):
        first, rest = parent.get("prefixItems", []), [items]
        if isinstance(items, list):  # Older drafts write a tuple this way.
            first, rest = items, [parent.get("additionalItems")]
        found = (first[int(key) : int(key) + 1] or rest) if key.isdecimal() else first + rest
        return [schema for schema in found if isinstance(schema, Mapping)]
    sure, unsure = [named[key]] if key in named else [], []
    for pattern, schema in (parent.get("patternProperties") or {}).items():
        if next(patterns, None) is None or not _is_quick(pattern, key):
            unsure.append(schema)
        elif _matches(pattern, key):
            sure.append(schema)
    if sure:
        return [{"allOf": sure}]
    return [s for s in (*unsure, parent.get("additionalProperties")) if isinstance(s, Mapping)]


def _is_quick(pattern: str, key: str) -> bool:
    """Whether a caller's pattern is simple enough that it cannot backtrack for long."""
    repeats = len(re.findall(r"(?<!\()\?|[*+{]", pattern))
    is_simple = (
        repeats <= 2 and pattern.count("|") <= 4 and not re.search(r"\)[*+{]|\(\?x", pattern)
    )
    return is_simple and len(pattern) <= 200 and len(key) <= 64


def _matches(pattern: str, key: str) -> bool:
    try:
        return bool(re.search(pattern, key))
    except (re.error, OverflowError):
        return False


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the branches of a schema, with its references followed and its `allOf` merged.

    A schema that is malformed, or has too many branches to list, gives `[{}]`.
    """
    try:
        return _Expander(root).expand(schema)
    except _MALFORMED:
        return [{}]


def pointer_steps(reference: str) -> list[str]:
    """Split a `$ref` into its document and the keys that lead to its target."""
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")]


def resolve(reference: str, root: Schema) -> Any:
    """Return the schema at a JSON pointer, or `{}` if there is none."""
    start, *steps = pointer_steps(reference)
    found: Any = root if start == "#" else {}
    for name in steps:
        found = found[int(name)] if isinstance(found, list) else found.get(name, {})
    return found


@dataclass(slots=True)
class _Expander:
    """Rewrites schemas as lists of alternatives, in a bounded number of steps."""

    root: Schema
    steps: int = 0
    known: dict[int, tuple[Schema, list[Schema]]] = field(default_factory=dict)
    """Each schema is kept beside its alternatives, so that its id is not used again."""

    def expand(self, schema: Any) -> list[Schema]:
        self._spend(1)
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        if _COMBINATORS.isdisjoint(schema):
            return [schema]
        if id(schema) not in self.known:
            self.known[id(schema)] = schema, []  # A cycle adds no alternative.
            self.known[id(schema)] = schema, self._combine(schema)
        return self.known[id(schema)][1]

    def _combine(self, schema: Schema) -> list[Schema]:
        parts = [[each] for each in schema.get("allOf", ())]
        parts += [schema[word] for word in ("anyOf", "oneOf") if schema.get(word)]
        if "$ref" in schema:
            parts.append([resolve(schema["$ref"], self.root)])
        found: list[Schema] = [{k: v for k, v in schema.items() if k not in _COMBINATORS}]
        for branches in parts:
            others: dict[int, Schema] = {}
            for branch in branches:
                options = self.expand(branch)
                self._spend(len(options))
                others |= {id(option): option for option in options}
            merged = (self._merge(one, other) for one in found for other in others.values())
            found = [option for option in merged if option is not None]
        return found

    def _merge(self, one: Schema, other: Schema) -> Schema | None:
        """Return a schema with the types and members of both, or None if no type fits both."""
        if not (one and other):
            return one or other
        self._spend(len(one) + len(other))
        merged = {**other, **one}
        for word in one.keys() & other.keys():
            first, second = one[word], other[word]
            if word == "type":
                if not (types := _common_types(_stated_types(one), _stated_types(other))):
                    return None
                merged[word] = types[0] if len(types) == 1 else types
            elif word in ("properties", "patternProperties"):
                self._spend(len(first) + len(second))
                both = {k: {"allOf": [first[k], second[k]]} for k in first.keys() & second.keys()}
                merged[word] = {**first, **second, **both}
            elif word == "required":
                self._spend(len(first) + len(second))
                merged[word] = [*first, *second]
            elif word in ("items", "additionalProperties") and not isinstance(first, list):
                merged[word] = False if False in (first, second) else {"allOf": [first, second]}
        return merged

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MAX_STEPS:
            raise ValueError("the schema has too many branches")


def _common_types(one: set[str], other: set[str]) -> list[str]:
    if "other" in one | other:
        return sorted(other if "other" in one else one)
    has_integers = ("integer" in one and "number" in other) or (
        "integer" in other and "number" in one
    )
    return sorted((one & other) | ({"integer"} if has_integers else set()))
