"""Check a tool call against its schema while it arrives, in whatever format it was written.

The reader has already turned the arguments into JSON. A value is checked as soon as it is complete.
Free text, and objects and lists whose members do not depend on each other, need not be complete:
they can be sent as they come, since some ending can always make them valid.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from endturn.core.chunk import CallFault
from endturn.grammar.continuation import Container, ResumePoint
from endturn.model.formats.schemas import (
    Schema,
    as_json,
    as_literal,
    literal_kind,
    options_of,
    quoted,
)
from endturn.model.formats.tool_format import CallSite
from endturn.model.formats.validation import (
    UNDECIDABLE,
    admits,
    assertions,
    fits,
    sole_branch,
)

_TOKEN = re.compile(r'[\s,:]+|[{}\[\]"]|[^\s,:{}\[\]"]+')
_STRING_TEXT = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_FIRST_KEY = re.compile(r'\s*\{\s*(?:"((?:[^"\\]|\\.)*+)"|\})')
_LONGEST_KEY = 512
_WRAPPED = re.compile(r'\s*\{\s*(?:"name"\s*:\s*"[^"]*"\s*,\s*)?"[^"]*"\s*:(.*)\}\s*', re.DOTALL)
# With only these keywords, the start of a value that is right so far can always be completed.
_STREAMABLE = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
    "string": {"type", "minLength"},
}
_NOWHERE = -1


class _Level(NamedTuple):
    """An object or a list that is open."""

    outer: "_Level | None"
    container: Container
    options: list[Schema]
    """Every schema that it might have, which decides the types of its members."""
    schema: Schema | None
    """The schema that its members are checked by, or None if it is checked when complete."""


class CallCheck:
    """Follows one call's arguments, and converts values that only have the wrong type."""

    def __init__(self, name: str, schema: Schema | None, site: CallSite | None) -> None:
        """`schema` is None if no tool has this name."""
        self.fault: CallFault | None = "name" if schema is None else None
        self.settled = site.position if site else 0
        """The offset in the reply up to which the call is right, and can be resumed."""
        self._name, self._site, self._root = name, site, schema or {}
        self._resumable: tuple[_Level, int | None] | None = None
        self._opening: list[tuple[str, int]] | None = []
        """The fragments so far, until the first key shows that the arguments are not wrapped."""
        self._is_wrapped = False
        self._output: list[str] = []
        self._level: _Level | None = None
        self._expects_key = False
        self._in_string = False
        self._string: list[str] | None = None
        """The text so far of a key, or of a string that stands where none is allowed."""
        self._free_text_at: int | None = None
        self._lacks_text = False
        self._whole: tuple[_Level | None, Any, list[str]] | None = None
        """The place, the schema and the text of a value that is checked when it is complete."""

    @property
    def resume_point(self) -> ResumePoint | None:
        """The last place from which a grammar can complete the call."""
        level, string_at = self._resumable or (None, None)
        containers = []
        while level:
            containers.append(level.container)
            level = level.outer
        name = None if self.fault == "name" else self._name
        return self._site and ResumePoint(self.settled, self._site, name, containers, string_at)

    def feed(self, fragment: str, position: int) -> str:
        """Take a fragment that was read up to `position`, and return the JSON to pass on."""
        if self._free_text_at is not None and '"' not in fragment and not self.fault:
            assert self._level  # Nearly every token of a long call takes this path.
            self.settled, self._resumable = position, (self._level, self._free_text_at)
            self._lacks_text = False
            return fragment
        if self._opening is None:
            self._scan(fragment, position)
        else:
            self._opening.append((fragment, position))
            self._look_at_first_key(self._opening)
        return self._take_output()

    def finish(self) -> str:
        """Return the arguments that were held in case they were wrapped."""
        if self._opening:
            text = "".join(fragment for fragment, _ in self._opening)
            self._scan(_unwrapped(text, self._root) or text, _NOWHERE)
        return self._take_output()

    def _look_at_first_key(self, fragments: list[tuple[str, int]]) -> None:
        if self._is_wrapped:
            return
        text = "".join(fragment for fragment, _ in fragments)
        if not (first := _FIRST_KEY.match(text)) and len(text) < _LONGEST_KEY:
            return
        self._is_wrapped = bool(first and first[1] and _is_foreign(first[1], self._root))
        if not self._is_wrapped:
            self._opening = None
            for fragment, position in fragments:
                self._scan(fragment, position)

    def _scan(self, text: str, position: int) -> None:
        at, ends_value = 0, False
        while at < len(text):
            found = (_STRING_TEXT if self._in_string else _TOKEN).match(text, at)
            assert found
            at = found.end()
            if not self._in_string:
                ends_value = self._token(found[0], position)
                continue
            self._write(found[0], self._string)
            self._lacks_text &= not found[0]
            if at < len(text):
                at, ends_value = at + 1, self._end_string()
            elif self._free_text_at is not None:
                ends_value = True
        if ends_value and not self.fault and position != _NOWHERE:
            self._settle(position)

    def _settle(self, position: int) -> None:
        if self._level and not self._whole:
            self.settled, self._resumable = position, (self._level, self._free_text_at)

    def _token(self, token: str, position: int) -> bool:
        """Take a token that stands outside strings, and return whether it ends a value."""
        first = token[0]
        if first.isspace() or first in ",:":
            self._write(token)
            return False
        if first in "}]":
            self._write(token)
            self._end_container()
        elif self._expects_key:
            self._in_string, self._string = True, []
            return False
        elif not self._begin_value(token, position):
            return False
        self._end_value()
        return True

    def _begin_value(self, token: str, position: int) -> bool:
        """Take the first token of a value, and return whether that is all of it."""
        kind, options = literal_kind(token), self._options()
        is_allowed = _allows(options, kind)
        if kind == "string" and not is_allowed:
            self._in_string, self._string = True, []
            return False
        if kind in ("number", "boolean") and not is_allowed and _allows(options, "string"):
            kind, token = "scalar", quoted(token)
        streamed = self._enter(kind)
        self._write(token)
        if kind == "string":
            self._in_string, self._free_text_at = True, None if streamed is None else position
            self._lacks_text = bool(streamed and streamed.get("minLength"))
        elif kind in ("object", "array"):
            self._expects_key = kind == "object"
            self._level = _Level(self._level, Container(kind, position), options, streamed)
        return kind not in _STREAMABLE

    def _enter(self, kind: str) -> Schema | None:
        """Count a new value, and return its schema if it can be checked as it arrives."""
        level = self._level
        if level and level.container.kind == "array":
            self._level = level = level._replace(container=level.container.with_item())
        if self._whole:
            return None
        schema: Any = True
        try:
            schema = _member_schema(level) if level else self._root
            branch = sole_branch(schema, kind, self._root) if kind in _STREAMABLE else None
            if branch is not None and _is_streamable(branch, kind):
                return branch
        except UNDECIDABLE:
            pass
        self._whole = level, schema, []
        return None

    def _end_string(self) -> bool:
        """Take a closing quote, and return whether it ends a value."""
        parts, self._string, self._in_string, self._free_text_at = self._string, None, False, None
        if parts is None:
            self._write('"')
            if self._lacks_text:
                self.fault = self.fault or "arguments"
            self._end_value()
            return True
        text = '"' + "".join(parts) + '"'
        if self._expects_key:
            assert self._level
            self._write(text)
            container = self._level.container.with_key(json.loads(text))
            self._level, self._expects_key = self._level._replace(container=container), False
            return False
        literal = as_literal(json.loads(text))
        if literal and _allows(self._options(), literal_kind(literal)):
            self._scan(literal, _NOWHERE)
        else:
            self._enter("scalar")
            self._write(text)
            self._end_value()
        return True

    def _end_container(self) -> None:
        assert self._level
        self._level, container, _, schema = self._level
        if schema is not None:
            outline: Any = [None] * container.length
            if container.kind == "object":
                outline = dict.fromkeys(container.keys)
            self._check(outline, {k: schema.get(k) for k in ("required", "minItems")})

    def _end_value(self) -> None:
        level = self._level
        self._expects_key = level is not None and level.container.kind == "object"
        if self._whole and self._whole[0] is level:
            (_, schema, parts), self._whole = self._whole, None
            with suppress(RecursionError):
                self._check(json.loads("".join(parts), parse_int=_integer), schema)

    def _check(self, value: Any, schema: Any) -> None:
        if not self.fault and not fits(value, schema, self._root):
            self.fault = "arguments"

    def _options(self) -> list[Schema]:
        if not (level := self._level):
            return [self._root]
        return options_of(level.container.key, level.options, self._root)

    def _write(self, text: str, held: list[str] | None = None) -> None:
        if held is not None:
            held.append(text)
            return
        self._output.append(text)
        if self._whole:
            self._whole[2].append(text)

    def _take_output(self) -> str:
        text = "".join(self._output)
        self._output.clear()
        return text


def _member_schema(level: _Level) -> Any:
    """Return the schema of the member that has just begun."""
    schema, container = level.schema or {}, level.container
    if container.kind == "array":
        most = schema.get("maxItems")
        return False if most is not None and container.length > most else schema.get("items", True)
    return (schema.get("properties") or {}).get(
        container.key, schema.get("additionalProperties", True)
    )


def _is_streamable(schema: Schema, kind: str) -> bool:
    is_tuple = isinstance(schema.get("items"), list)
    is_simple = assertions(schema, kind) <= _STREAMABLE[kind] and not is_tuple
    return is_simple and not (kind == "string" and schema.get("minLength", 0) > 1)


def _allows(options: list[Schema], kind: str) -> bool:
    try:
        return any(admits(option, kind) for option in options)
    except UNDECIDABLE:
        return True


def _is_foreign(key: str, root: Schema) -> bool:
    """Whether the schema lists the tool's arguments, and this is none of them."""
    listed = root.get("properties")
    is_map = root.get("additionalProperties") or root.get("patternProperties")
    return isinstance(listed, dict) and json.loads(f'"{key}"') not in listed and not is_map


def _unwrapped(text: str, root: Schema) -> str | None:
    """Return the arguments if the model put them all into one that the tool does not have."""
    inner = as_json(found[1]) if (found := _WRAPPED.fullmatch(text)) else None
    if inner and inner[0] == '"':
        inner = as_json(json.loads(inner))
    value = inner and json.loads(inner, parse_int=_integer)
    is_arguments = isinstance(value, dict) and value.keys() <= root["properties"].keys()
    return inner if is_arguments else None


def _integer(digits: str) -> float:
    """Read an integer. Python refuses to convert one of thousands of digits exactly."""
    return int(digits) if len(digits) < 1000 else float(digits)
