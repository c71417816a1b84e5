"""Build xgrammar's structural tags. A string given in place of a tag matches itself."""

from collections.abc import Mapping, Sequence
from typing import Any

from endturn.grammar.constraint import Constraint
from endturn.grammar.ebnf import literal

Tag = dict[str, Any]
ARGUMENT_RULE = "endturn.argument"


def of(constraint: Constraint) -> Tag:
    """Return the constraint as a tag that can be nested in others."""
    match constraint.kind:
        case "json":
            return json(constraint.value)
        case "regex":
            return regex(constraint.value)
        case "choice":
            return either(*constraint.value)
        case "grammar":
            return grammar(constraint.value)
    return {**constraint.value, "type": "structural_tag"}


def json(schema: Mapping[str, Any]) -> Tag:
    return {"type": "json_schema", "json_schema": schema}


def regex(pattern: str) -> Tag:
    return {"type": "regex", "pattern": pattern}


def grammar(text: str) -> Tag:
    return {"type": "grammar", "grammar": text}


def text_without(markers: Sequence[str]) -> Tag:
    return {"type": "any_text", "excludes": list(markers)}


def argument_until(close: str) -> Tag:
    """Match free text up to `close`. The rule's name tells `guard` to keep special tokens out."""
    text = f"TagDispatch(excludes=({literal(close)}), loop_after_dispatch=false)"
    return grammar(f"root ::= {ARGUMENT_RULE}\n{ARGUMENT_RULE} ::= {text}")


def text_until(marker: str) -> Tag:
    return sequence(text_without([marker]), marker)


def tag(begin: str, content: Tag, end: str) -> Tag:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def one_or_more(tags: Sequence[Tag], separator: str) -> Tag:
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": separator,
        "at_least_one": True,
    }


def sequence(*parts: Tag | str) -> Tag:
    elements = [_as_tag(part) for part in parts if part]
    return {"type": "sequence", "elements": elements} if elements else _as_tag("")


def either(*options: Tag | str | None) -> Tag:
    return {"type": "or", "elements": [_as_tag(option) for option in options if option is not None]}


def optional(*parts: Tag | str) -> Tag:
    return {"type": "optional", "content": sequence(*parts)}


def repeat(content: Tag, fewest: int = 0, most: int | None = None) -> Tag:
    return {
        "type": "repeat",
        "content": content,
        "min": fewest,
        "max": -1 if most is None else most,
    }


def _as_tag(part: Tag | str) -> Tag:
    return {"type": "const_string", "value": part} if isinstance(part, str) else part
