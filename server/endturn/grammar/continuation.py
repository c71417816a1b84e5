"""Build the constraint under which a model completes or replaces a call that it got wrong."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from endturn.core.conversation import Tool
from endturn.grammar import call_tags, tags
from endturn.grammar.tags import Tag
from endturn.grammar.tool_calls import call_starts, framed
from endturn.model.formats.markers import KEY, NAME
from endturn.model.formats.output import Framing
from endturn.model.formats.schemas import Schema
from endturn.model.formats.tool_format import Arguments, CallSite, Json, Markup, Python, ToolFormat
from endturn.model.formats.validation import sole_branch

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = ('"""', "'''", '"', "'")


class Container(NamedTuple):
    """An object or a list in a call's arguments, as far as it has been written."""

    kind: str
    position: int
    """The offset in the reply just after its opening bracket."""
    keys: frozenset[str] = frozenset()
    key: str = ""
    """The last of the keys."""
    length: int = 0

    def with_key(self, key: str) -> Self:
        return type(self)(self.kind, self.position, self.keys | {key}, key)

    def with_item(self) -> Self:
        return type(self)(self.kind, self.position, length=self.length + 1)


class ResumePoint(NamedTuple):
    """A place in a reply up to which a call is right: its start, a value's end, or in free text."""

    position: int
    site: CallSite
    name: str | None = None
    """The tool, if the model has named one that was offered."""
    containers: Sequence[Container] = ()
    """Those that are open there, innermost first. There are none at the start of the call."""
    string_at: int | None = None
    """The offset just after the opening quote of the string that is open there."""


class Continuation(NamedTuple):
    tag: Tag
    ends_turn: bool
    """Whether nothing can follow, as when the call's closing marker is an end token."""


def answer_instead(format: ToolFormat, framing: Framing) -> Continuation:
    """Match an answer in the place of a call, up to the end of the turn.

    A model that is denied its marker tries the call without it, or with a similar one. So the
    answer starts as a sentence does, and holds no other text with which a call could start.
    """
    inner = (start for start in format.starts if len(start) > 2)
    rest = tags.text_without(list(dict.fromkeys([*call_starts(format), *inner])))
    text = tags.sequence(call_tags.BEFORE_CALLS, tags.regex(r"""[^\s{<\[("'`]"""), rest)
    # The answer may be open already, if the format has its calls inside one.
    unopened = framed(text, replace(framing, answer_open=""))
    tag = tags.either(framed(text, framing), unopened) if framing.answer_open else unopened
    return Continuation(tag, ends_turn=True)


def rest_of_call(
    point: ResumePoint,
    reply: str,
    format: ToolFormat,
    tools: Sequence[Tool],
    narrowed: Callable[[Sequence[Tool]], Sequence[Tool]],
    end_texts: Collection[str],
) -> Continuation:
    """Match the rest of one call from `point` in the text of the reply, or only a new name.

    `narrowed` returns tools with the enforceable part of their schemas.
    """
    is_new = point.site.is_first and not point.containers
    syntax = format.syntax if is_new else point.site.syntax
    tail = syntax.tail
    for text in end_texts:
        tail = tail.partition(text)[0]
    before = (call_tags.BEFORE_CALLS, syntax.open) if is_new else (syntax.separator or "",)
    head = syntax.head.rstrip(" ")  # A space belongs to the token that follows it.
    if point.name is None and head.partition(NAME)[2]:
        # With a name that is right, the model can write the arguments freely. No schema is needed.
        heads = (tags.sequence(*call_tags.filled(head, tool.name)) for tool in tools)
        return Continuation(tags.sequence(*before, tags.either(*heads)), ends_turn=False)
    tools = narrowed([tool for tool in tools if point.name in (None, tool.name)])
    if point.containers:
        [tool] = tools
        rest = _rest_of_arguments(point, reply, syntax.arguments, tool.schema)
        tag = tags.sequence(*rest, *call_tags.filled(tail, tool.name))
    else:
        calls = tags.either(*(call_tags.call(syntax, tool, tail) for tool in tools))
        tag = tags.sequence(*before, calls)
    return Continuation(tag, ends_turn=tail != syntax.tail)


def _rest_of_arguments(
    point: ResumePoint, reply: str, style: Arguments, root: Schema
) -> Iterator[Tag | str]:
    if point.string_at is not None:
        yield _rest_of_string(reply, point.string_at, style, point.containers[0].key)
    schemas = list(_schemas(point.containers[::-1], root))[::-1]
    *inner, (arguments, schema) = zip(point.containers, schemas, strict=True)
    literal = style if isinstance(style, Json) else Json()
    for container, nested in inner:
        is_object = container.kind == "object"
        yield (
            _more_members(literal, container, nested)
            if is_object
            else _more_items(container, nested)
        )
        yield _CLOSERS[reply[container.position - 1]]
    if isinstance(style, Markup):  # The reader stops before the whitespace that ends a marker.
        yield style.after_value[len(style.after_value.rstrip()) :]
    yield _more_members(style, arguments, schema)
    yield "}" * isinstance(style, Json)


def _schemas(containers: Sequence[Container], root: Schema) -> Iterator[Schema]:
    """Yield the schema of each container, from the outermost, with the root's definitions."""
    member = root
    for container in containers:
        schema = sole_branch(member, container.kind, root) or {}
        yield {**schema, "$defs": root.get("$defs", {})}
        other = schema.get("items") or schema.get("additionalProperties") or {}
        member = schema.get("properties", {}).get(container.key, other)


def _rest_of_string(reply: str, start: int, style: Arguments, key: str) -> Tag:
    if isinstance(style, Markup):
        close = style.after_value.replace(KEY, key).rstrip()
        has_cdata = style.has_cdata and reply.startswith("<![CDATA[", start)
        return call_tags.text_closed_by("]]>" * has_cdata + close)
    marker = style.quote if isinstance(style, Json) else ""
    known = (marker, *_QUOTES[0 if isinstance(style, Python) else 2 :])
    quote = next((each for each in known if each and reply.endswith(each, 0, start)), marker or '"')
    if len(quote) > 1:
        return call_tags.text_closed_by(quote)
    return tags.regex(rf"([^{quote}\\\x00-\x1f]|\\[{quote}\\/bfnrt]|\\u[0-9a-fA-F]{{4}})*{quote}")


def _more_members(style: Arguments, container: Container, schema: Schema) -> Tag:
    """Match the members that the model has not written yet, in the order of the schema."""
    separator, required = call_tags.separator(style), schema.get("required", ())
    parts = []
    for name in schema.get("properties", ()):
        if name not in container.keys:
            member = tags.sequence(separator, _member(style, name, schema))
            parts.append(member if name in required else tags.optional(member))
    others = schema.get("additionalProperties", {})
    if others is not False and isinstance(style, Json):
        value = tags.json({**others, "$defs": schema["$defs"]})
        parts.append(tags.repeat(tags.sequence(", ", tags.json({"type": "string"}), ": ", value)))
    return tags.sequence(*parts)


def _member(style: Arguments, name: str, schema: Schema) -> Tag:
    if style != Json():
        return call_tags.member(style, name, schema)
    key = json.dumps(name, ensure_ascii=False)
    return tags.sequence(f"{key}: ", call_tags.json_value(name, schema))


def _more_items(container: Container, schema: Schema) -> Tag | str:
    fewest = max(schema.get("minItems", 0) - container.length, 0)
    most = schema["maxItems"] - container.length if "maxItems" in schema else None
    if most == 0 or (items := schema.get("items", {})) is False:
        return ""
    return tags.repeat(
        tags.sequence(", ", tags.json({**items, "$defs": schema["$defs"]})), fewest, most
    )
