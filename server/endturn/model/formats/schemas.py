"""Use a tool's schema to give a type to a value that the model wrote as bare text."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

_MEMBER = re.compile(r'\s*[{,]\s*("(?:\\.|[^"\\])*+")\s*:\s*')
PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse)


def as_json(text: str) -> str | None:
    """Return the text if it is exactly one JSON value."""
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None
    return text.strip()


def retyped(arguments: str, schema: Schema) -> str:
    """Quote or unquote each value in an external parser's arguments, to match the schema."""
    if not (as_json(arguments) or "").startswith("{"):
        raise ValueError("the arguments are not a JSON object")
    members = dict(_members(arguments))
    for key, value in members.items():
        options = options_of(key, [schema], schema)
        if options and all("type" in option or "enum" in option for option in options):
            members[key] = _retyped(value, options)
    return "{" + ", ".join(f"{quoted(key)}: {value}" for key, value in members.items()) + "}"


def _members(text: str) -> Iterator[tuple[str, str]]:
    """Yield an object's keys with the source text of each value, so that no number loses digits."""
    at = 0
    while key := _MEMBER.match(text, at):
        at = _DECODER.raw_decode(text, key.end())[1]
        yield json.loads(key[1]), text[key.end() : at]


def _retyped(value: str, options: list[Schema]) -> str:
    if not value.startswith('"'):
        return typed(value, options)
    text = json.loads(value)
    if "string" not in types_of(options):
        return as_literal(text) or value
    # The grammars of external parsers allow whitespace around a value, and the parsers keep it.
    listed = [word for option in options for word in option.get("enum", ())]
    return quoted(text.strip()) if text not in listed and text.strip() in listed else value


def options_of(key: str, parents: list[Schema], root: Schema) -> list[Schema]:
    """Return the alternatives of a member's schema, or `[{}]` if it is missing or malformed."""
    try:
        found = [parent.get("properties", {}).get(key, parent.get("items")) for parent in parents]
        options = alternatives({"anyOf": found}, root) if any(found) else []
        types_of(options)
    except (AttributeError, TypeError):
        options = []
    return options or [{}]


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the branches of a schema, following its unions and references."""
    found: list[Schema] = []
    seen, pending = set(), [schema]
    for option in pending:  # The list grows as branches are opened.
        if not isinstance(option, dict) or id(option) in seen:
            continue
        seen.add(id(option))
        if "$ref" in option:
            section, _, name = option["$ref"].removeprefix("#/").partition("/")
            pending.append(root.get(section, {}).get(name, {}))
        elif branches := option.get("anyOf") or option.get("oneOf") or option.get("allOf"):
            pending += branches
        else:
            found.append(option)
    return found


def is_plain_text(options: list[Schema]) -> bool:
    """Whether a value can only be null or a free-form string, and so needs no quotes."""
    shaped = any("pattern" in option or "format" in option for option in options)
    return not shaped and types_of(options) <= {"string", "null"}


def types_of(options: list[Schema]) -> set[str]:
    types: set[str] = set()
    for option in options:
        if listed := [option["const"]] if "const" in option else option.get("enum"):
            types |= {{str: "string", type(None): "null"}.get(type(v), "other") for v in listed}
        else:
            stated = option.get("type", "other")
            types |= {stated} if isinstance(stated, str) else set(stated)
    return types


def typed(value: str, options: list[Schema]) -> str:
    """Convert bare text to JSON of a type that the schema's alternatives allow."""
    types = types_of(options)
    literal = as_json(PYTHON_WORDS.get(value.strip(), value))
    if literal == "null" and "null" in types:
        return literal
    if literal is None or is_plain_text(options):
        return quoted(value)
    return literal if literal.startswith('"') or types - {"string", "null"} else quoted(value)


def as_literal(text: str) -> str | None:
    """Return the JSON for a text that is one JSON or Python literal, or else None."""
    try:
        return as_json(text) or json.dumps(
            ast.literal_eval(text), ensure_ascii=False, allow_nan=False
        )
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
