"""Build the structural tags for one tool call and its arguments, in a model's own format."""

import re
from collections.abc import Mapping
from typing import Any

from endturn.core.conversation import Tool
from endturn.grammar import tags
from endturn.grammar.tags import Tag
from endturn.model.formats.markers import ID, INDEX, KEY, NAME, SLOT, TYPE, pieces
from endturn.model.formats.schemas import Schema, alternatives, is_plain_text, types_of
from endturn.model.formats.tool_format import Arguments, CallSyntax, Json, Markup, Python

BEFORE_CALLS = tags.regex(r" ?\n{0,2}")
_SLOTS = {INDEX: tags.regex("[0-9]{1,4}"), ID: tags.regex("[A-Za-z0-9_-]{1,40}")}
_SLOTS[TYPE] = tags.regex("[a-z]{1,16}")
_BARE_KEY = re.compile(r"[\w.-]+")


def call(syntax: CallSyntax, tool: Tool, tail: str) -> Tag:
    """Match one call to the tool, from its head to `tail`."""
    begin, *head = filled(syntax.head, tool.name)
    *rest, end = filled(tail, tool.name)
    schema = {**tool.schema, "type": "object"}
    return tags.tag(begin, tags.sequence(*head, _arguments(syntax.arguments, schema), *rest), end)


def filled(marker: str, name: str) -> list[Any]:
    """Fill a marker's slots. Strings alternate with tags, and come first and last."""
    parts = re.split(f"({SLOT.pattern})", marker)
    joined: list[Any] = [""]
    for part in (name if part == NAME else _SLOTS.get(part, part) for part in parts):
        joined += [part, ""] if isinstance(part, dict) else [joined.pop() + part]
    return joined


def member(style: Arguments, name: str, schema: Schema) -> Tag:
    """Match one named argument, in any style but plain JSON."""
    if isinstance(style, Markup):
        return _marked_up(style, name, schema)
    if isinstance(style, Python):
        return tags.sequence(f"{name}=", _python_value(name, schema))
    return tags.sequence(f"{name}:", _custom_quoted_value(style, name, schema))


def separator(style: Arguments) -> str:
    """Return the text between two arguments."""
    if isinstance(style, Markup):
        return style.separator
    return "," if isinstance(style, Json) and style.quote else ", "


def text_closed_by(close: str) -> Tag:
    """Match the rest of an unescaped string, and the marker that closes it."""
    return tags.sequence(tags.argument_until(pieces(close.strip())[0]), close)


def _arguments(style: Arguments, schema: Schema) -> Tag:
    """Return the tag for arguments that fit the schema.

    xgrammar's own markup styles are not used, since they let a bounded string run past its closing
    tag. An object that is more than named properties is written as JSON, which every parser reads.
    """
    names = list(schema.get("properties", ()))
    is_list = bool(names) or ("properties" in schema) or schema.get("additionalProperties") is False
    is_counted = "minProperties" in schema or "maxProperties" in schema
    if style == Json() or not is_list or is_counted or not all(map(_BARE_KEY.fullmatch, names)):
        return tags.json(schema)
    if is_braced := isinstance(style, Json):
        names.sort(key=str.lower)  # Templates show the arguments in this order.
    members = {name: member(style, name, schema) for name in names}
    joined = _joined(members, set(schema.get("required", ())), separator(style))
    return tags.sequence("{", joined, "}") if is_braced else joined


def _joined(members: Mapping[str, Tag], required: set[str], separator: str) -> Tag:
    # The pivot is a required member, or else the last. A member before it carries the separator
    # that follows, and a member after it the one that precedes, so any optional one can be omitted.
    pivot = next((i for i, name in enumerate(members) if name in required), len(members) - 1)
    parts = []
    for i, (name, member) in enumerate(members.items()):
        part = tags.sequence(separator * (i > pivot), member, separator * (i < pivot))
        parts.append(part if name in required else tags.optional(part))
    return tags.sequence(*parts)


def _marked_up(style: Markup, name: str, root: Schema) -> Tag:
    options = alternatives(root["properties"][name], root)
    close = style.after_value.replace(KEY, name)
    if is_plain_text(options) and not style.quotes_strings:
        texts = [_plain_text(option, pieces(close.strip())[0]) for option in options]
        value = tags.either(*texts, *["null"] * _allows_null(options))
    else:
        value = _python_value(name, root)  # Many templates print a boolean as Python does.
    opening, labels = style.before_key + name + style.before_value, dict(style.types)
    kinds = [kind for kind in labels if kind in types_of(options)] or labels
    openings = dict.fromkeys(opening.replace(TYPE, labels[kind]) for kind in kinds)
    return tags.sequence(tags.either(*openings) if openings else opening, value, close)


def _python_value(name: str, root: Schema) -> Tag:
    """Match a JSON value, or `True`, `False` and `None` where the schema allows them."""
    options = alternatives(root["properties"][name], root)
    is_boolean = any(o.get("type") == "boolean" and "enum" not in o for o in options)
    constants = ["True", "False"] * is_boolean + ["None"] * _allows_null(options)
    return tags.either(json_value(name, root), *constants)


def _custom_quoted_value(style: Json, name: str, root: Schema) -> Tag:
    options = alternatives(root["properties"][name], root)
    if not is_plain_text(options):
        return json_value(name, root)
    texts = [text for option in options if (text := _plain_text(option, style.quote))]
    quoted = [tags.sequence(style.quote, text, style.quote) for text in texts]
    return tags.either(*quoted, *["null"] * _allows_null(options))


def _plain_text(option: Schema, close: str) -> Tag | None:
    if "enum" in option:
        texts = [text for text in option["enum"] if text is not None and close not in text]
        return tags.either(*texts) if texts else None
    if option["type"] == "null":
        return None
    if "minLength" in option or "maxLength" in option:
        count = f"{option.get('minLength', 0)},{option.get('maxLength', '')}"
        return tags.regex(f"[^{re.escape(close[0])}]{{{count}}}")
    return tags.argument_until(close)


def _allows_null(options: list[Schema]) -> bool:
    return any(o.get("type") == "null" or None in o.get("enum", ()) for o in options)


def json_value(name: str, root: Schema) -> Tag:
    return tags.json({**root["properties"][name], "$defs": root.get("$defs", {})})
