"""The grammar of one call's arguments, in the style of the model's format."""

import re
from collections.abc import Mapping

from endturn.grammar import tags
from endturn.grammar.tags import Tag
from endturn.model.formats.markers import KEY, TYPE, pieces
from endturn.model.formats.schemas import Schema, alternatives, is_plain_text, types_of
from endturn.model.formats.tool_format import Arguments, Json, Markup, Python

_BARE_KEY = re.compile(r"[\w.-]+")


def arguments(style: Arguments, schema: Schema) -> Tag:
    """xgrammar's own markup styles let a bounded string run past its closing tag.

    So the arguments are laid out here. An object that is more than a list of named properties is
    written as JSON, which every reader takes too.
    """
    names = list(schema.get("properties", ()))
    is_list = bool(names) or ("properties" in schema) or schema.get("additionalProperties") is False
    is_counted = "minProperties" in schema or "maxProperties" in schema
    if style == Json() or not is_list or is_counted or not all(map(_BARE_KEY.fullmatch, names)):
        return tags.json(schema)
    required = set(schema.get("required", ()))
    if isinstance(style, Markup):
        members = {name: _marked_up(style, name, schema) for name in names}
        return _joined(members, required, style.separator)
    if isinstance(style, Python):
        members = {name: tags.sequence(f"{name}=", _python_value(name, schema)) for name in names}
        return _joined(members, required, ", ")
    names.sort(key=str.lower)  # The order that templates show them in.
    members = {name: tags.sequence(f"{name}:", _loose_value(style, name, schema)) for name in names}
    return tags.sequence("{", _joined(members, required, ","), "}")


def _joined(members: Mapping[str, Tag], required: set[str], separator: str) -> Tag:
    # Separators point towards one member: a required one, or else the last.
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
        value = _python_value(name, root)  # Many templates print a flag as Python does.
    opening, words = style.before_key + name + style.before_value, dict(style.types)
    kinds = [kind for kind in words if kind in types_of(options)] or words
    openings = dict.fromkeys(opening.replace(TYPE, words[kind]) for kind in kinds)
    return tags.sequence(tags.either(*openings) if openings else opening, value, close)


def _python_value(name: str, root: Schema) -> Tag:
    """JSON, and Python's words for those of its constants that the schema allows."""
    options = alternatives(root["properties"][name], root)
    is_flag = any(o.get("type") == "boolean" and "enum" not in o for o in options)
    words = ["True", "False"] * is_flag + ["None"] * _allows_null(options)
    return tags.either(_json_value(name, root), *words)


def _loose_value(style: Json, name: str, root: Schema) -> Tag:
    options = alternatives(root["properties"][name], root)
    if not is_plain_text(options):
        return _json_value(name, root)
    texts = [text for option in options if (text := _plain_text(option, style.quote))]
    quoted = [tags.sequence(style.quote, text, style.quote) for text in texts]
    return tags.either(*quoted, *["null"] * _allows_null(options))


def _plain_text(option: Schema, close: str) -> Tag | None:
    if "enum" in option:
        words = [word for word in option["enum"] if word is not None and close not in word]
        return tags.either(*words) if words else None
    if option["type"] == "null":
        return None
    if "minLength" in option or "maxLength" in option:
        count = f"{option.get('minLength', 0)},{option.get('maxLength', '')}"
        return tags.regex(f"[^{re.escape(close[0])}]{{{count}}}")
    return tags.argument_until(close)


def _allows_null(options: list[Schema]) -> bool:
    return any(o.get("type") == "null" or None in o.get("enum", ()) for o in options)


def _json_value(name: str, root: Schema) -> Tag:
    return tags.json({**root["properties"][name], "$defs": root.get("$defs", {})})
