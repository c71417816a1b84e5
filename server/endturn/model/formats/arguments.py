"""Read a call's arguments, however they are written, as JSON text.

A reader takes the reply and a position, and gives what it read and where that ended, or raises
ValueError. JSON that the model wrote is kept as written, so no number loses digits.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]

_SPACE = re.compile(r"\s*")
_OBJECT_END = re.compile(r"\s*\}")
_STRING = r'"(?:\\.|[^"\\])*+"'
_MEMBER = re.compile(rf"\s*[{{,]\s*({_STRING})\s*:")
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER = json.JSONDecoder(parse_int=float, parse_constant=_refuse)


def expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError(f"expected {pattern.pattern}")


def read_json(text: str, at: int) -> tuple[str, int]:
    start = expect(_SPACE, text, at).end()
    end = _DECODER.raw_decode(text, start)[1]
    return text[start:end], end


def as_json(text: str) -> str | None:
    """The text if all of it is one JSON value."""
    try:
        _DECODER.decode(text)
    except ValueError:
        return None
    return text.strip()


def read_members(text: str, at: int) -> tuple[dict[str, str], int]:
    """A JSON object's values, each as JSON text."""
    whole, end = read_json(text, at)
    members, at = {}, 0
    while key := _MEMBER.match(whole, at):
        members[json.loads(key[1])], at = read_json(whole, key.end())
    return members, end


@dataclass(frozen=True, slots=True)
class Markup:
    """Arguments as tagged text, in which only the schema tells the string "1" from a number."""

    before_key: str
    before_value: str
    after_value: str

    def read(self, text: str, at: int, schema: Schema) -> tuple[str, int]:
        opening = re.compile(
            rf"\s*{_loosely(self.before_key)}([^<>\n]+){_loosely(self.before_value)}"
        )
        members = {}
        while found := opening.match(text, at):
            options = alternatives(schema.get("properties", {}).get(found[1], {}), schema)
            members[found[1]], at = self._read_value(text, found.end(), options)
        return _object(members), at

    def _read_value(self, text: str, at: int, options: list[Schema]) -> tuple[str, int]:
        close = self.after_value.strip()
        end = text.index(close, at)
        if not is_plain_text(options) and as_json(text[at:end]) is None:
            end = text.index(close, _json_end(text, at))  # Its strings may hold the marker.
        value = text[at:end]
        if self.before_value.endswith("\n"):
            value = value.removeprefix("\n").removesuffix("\n")
        return _typed(value, options), end + len(close)


@dataclass(frozen=True, slots=True)
class LooseJson:
    """Arguments as JSON with bare keys, and strings that stand unescaped between two markers."""

    quote: str

    def read(self, text: str, at: int, schema: Schema) -> tuple[str, int]:
        quote = re.escape(self.quote)
        token = re.compile(
            rf"\s*(?:{quote}(?P<text>.*?){quote}|{_STRING}|[{{}}\[\],:]"
            r'|(?P<key>[^{}\[\],:"<]++)(?=:)|[\w.+-]+)',
            re.DOTALL,
        )
        pieces: list[str] = []
        depth = 0
        while depth or not pieces:
            found = expect(token, text, at)
            piece, at = found[0].strip(), found.end()
            depth += (piece in ("{", "[")) - (piece in ("}", "]"))
            if found.lastgroup:
                pieces.append(_quoted(piece if found["key"] else found["text"]))
            elif piece != "," or not _OBJECT_END.match(text, at):
                pieces.append(_PYTHON_WORDS.get(piece, piece))
        if (arguments := as_json("".join(pieces))) is None:
            raise ValueError("the arguments are malformed")
        return arguments, at


def retyped(arguments: str, schema: Schema) -> str:
    """Another parser's arguments, with each value a string or not as the schema has it."""
    if not (as_json(arguments) or "").startswith("{"):
        raise ValueError("the arguments are not a JSON object")
    members, _ = read_members(arguments, 0)
    for key, value in members.items():
        options = alternatives(schema.get("properties", {}).get(key, {}), schema)
        if options and all("type" in option or "enum" in option for option in options):
            members[key] = _retyped(value, options)
    return _object(members)


def _retyped(value: str, options: list[Schema]) -> str:
    if not value.startswith('"'):
        return _typed(value, options)
    text = json.loads(value)
    if "string" not in _types(options):
        return as_json(text) or _python_as_json(text) or value
    # Their grammars allow whitespace around a value, which their parsers then keep.
    listed = [word for option in options for word in option.get("enum", ())]
    return _quoted(text.strip()) if text not in listed and text.strip() in listed else value


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The branches of a schema, through its unions and its references to definitions."""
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
    """Whether a value can only be null or a string of no set shape, and so needs no quotes."""
    shaped = any("pattern" in option or "format" in option for option in options)
    return not shaped and _types(options) <= {"string", "null"}


def _types(options: list[Schema]) -> set[str]:
    types: set[str] = set()
    for option in options:
        if listed := [option["const"]] if "const" in option else option.get("enum"):
            types |= {{str: "string", type(None): "null"}.get(type(v), "other") for v in listed}
        else:
            stated = option.get("type", "other")
            types |= {stated} if isinstance(stated, str) else set(stated)
    return types


def _typed(value: str, options: list[Schema]) -> str:
    types = _types(options)
    literal = as_json(_PYTHON_WORDS.get(value.strip(), value))
    if literal == "null" and "null" in types:
        return literal
    if literal is None or is_plain_text(options):
        return _quoted(value)
    return literal if literal.startswith('"') or types - {"string", "null"} else _quoted(value)


def _python_as_json(text: str) -> str | None:
    try:
        return json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return None


def _object(members: Mapping[str, str]) -> str:
    pairs = (f"{_quoted(key)}: {value}" for key, value in members.items())
    return f"{{{', '.join(pairs)}}}"


def _json_end(text: str, at: int) -> int:
    try:
        return read_json(text, at)[1]
    except ValueError:
        return at


def _loosely(marker: str) -> str:
    return r"\s*".join(map(re.escape, marker.split()))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
