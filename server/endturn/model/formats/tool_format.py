"""A tool-call format as plain data, which the parser and the grammar builder both read."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from endturn.model.formats.markers import ID, KEY, MARKER, NAME, SLOT, words

_MEMBER = r"""\s*["']\w+["']\s*:\s*(?:"[^"]*"|'[^']*'|[\w{}]+?)\s*"""
_ENVELOPE_HEAD = re.compile(rf"""(.*?)\{{((?:{_MEMBER},)*\s*["'](\w+)["']\s*:\s*)""", re.DOTALL)
_ENVELOPE_TAIL = re.compile(rf"((?:\s*,{_MEMBER})*)\s*(?<!\{{id)(?<!\{{index)\}}(.*)", re.DOTALL)
_NAME_KEY = re.compile(rf"""(\w+)["']\s*:\s*["']{re.escape(NAME)}["']""")
_BRACKETS = re.compile(r"([\s}\])]*)(.*)", re.DOTALL)
_OBJECT = '{"name": "{name}", "arguments": '
_CALL_WORD = re.compile("tool|call|func|python|action|invoke", re.IGNORECASE)


def is_call_marker(text: str) -> bool:
    """Whether the text is one marker whose name says that it belongs to a call."""
    return bool(MARKER.fullmatch(text) and _CALL_WORD.search(text))


class CallSite(NamedTuple):
    """Where in a reply a call starts, and how it is written."""

    position: int
    """The offset of the opening marker, or for a later call, of the end of the one before it."""
    syntax: "CallSyntax"
    is_first: bool


class CallEvent(NamedTuple):
    """One step in the reading of a call.

    A call has `begin`, its `arguments` in fragments, and then `end` or `abandon`. Text that was
    meant as a call, but broke before its arguments, has only `abandon`.
    """

    kind: Literal["begin", "arguments", "end", "abandon"]
    text: str = ""
    """The tool's name at `begin`, and a fragment of JSON at `arguments`."""
    position: int = 0
    """For a fragment, the offset in the reply up to which it was read."""
    site: CallSite | None = None
    """Set at `begin` and `abandon`, unless an external parser read the call."""
    id: str = ""
    """At `begin` and `end`, the id that the model has written so far, if the format has one."""


@dataclass(frozen=True, slots=True)
class Json:
    """Arguments written as one JSON object."""

    quote: str = ""
    """If set, keys are unquoted, and strings stand unescaped between two of these markers."""


@dataclass(frozen=True, slots=True)
class Python:
    """Arguments written as `key=literal`, separated by commas."""


@dataclass(frozen=True, slots=True)
class Markup:
    """Arguments written in tags, where the string "1" and the number 1 look the same."""

    before_key: str
    before_value: str
    """May contain the slot for the value's type."""
    after_value: str
    """May contain the slot for the key."""
    separator: str = ""
    types: tuple[tuple[str, str], ...] = ()
    """JSON Schema's types, each with the word that fills the slot."""
    quotes_strings: bool = False
    item: str = ""
    """If set, objects and lists are markup too, and this is the key of a list's items."""
    nesting: str = ""
    """The text before the first member of a nested object or list."""
    has_cdata: bool = False
    """Whether a string may be wrapped in an XML CDATA section."""


Arguments = Json | Python | Markup


class Envelope(NamedTuple):
    """A JSON object that holds both the name and the arguments, in any order."""

    before: str
    after: str
    name_key: str
    arguments_key: str
    keys: frozenset[str]


class Ending(NamedTuple):
    """The markup that follows the last value of a call whose arguments are literals."""

    brackets: str
    marker: str
    """The first word after the brackets, or "" for the end of the turn."""


@dataclass(frozen=True)
class CallSyntax:
    """One way to write calls: `open`, then `head`, arguments and `tail` for each, then `close`."""

    head: str
    tail: str = ""
    arguments: Arguments = Json()
    open: str = ""
    separator: str | None = ""
    """The text between two calls, or None if a turn holds only one call."""
    close: str = ""
    lead: tuple[str, ...] = ()
    """The markers of an empty answer, if the template writes one before calls."""
    is_fenced: bool = False
    """Whether `open` and `close` hold a plain code fence, which does not mark a call."""

    @cached_property
    def envelope(self) -> Envelope | None:
        head, tail = _ENVELOPE_HEAD.fullmatch(self.head), _ENVELOPE_TAIL.fullmatch(self.tail)
        if not (head and tail and (name := _NAME_KEY.search(head[2] + tail[1]))):
            return None
        keys = re.findall(r"""(\w+)["']\s*:""", head[2] + tail[1])
        return Envelope(head[1], tail[2], name[1], head[3], frozenset(keys))

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The markup before and after the JSON object of an envelope, or else around arguments."""
        return self.envelope[:2] if self.envelope else (self.head, self.tail)

    @cached_property
    def endings(self) -> tuple[Ending, ...]:
        """The ways in which the last call, or one before another, ends."""
        tail = ("" if isinstance(self.arguments, Python) else "}") + "}" * bool(self.envelope)
        tail += self.frame[1]
        next_call = (self.separator or "") + SLOT.split(self.head)[0]
        found: list[Ending] = []
        for text in (tail + self.close, tail + next_call):
            brackets, rest = _BRACKETS.findall(text)[0]
            marker = first[0] if (first := MARKER.match(rest)) else rest.strip()
            if brackets.strip() and (not found or len(marker) > 2):
                found.append(Ending("".join(brackets.split()), marker))
        return tuple(dict.fromkeys(found))

    @cached_property
    def opening_markers(self) -> tuple[str, ...]:
        """The texts that can only be meant as the start of a call, if they start a line."""
        found = []
        for opener in (self.open, ""):
            text, trigger = opener + self.frame[0], self.trigger(opener)
            first = "".join(words(trigger)[:1])
            # A marker before a slot other than the name may open an answer too.
            is_shared = SLOT.findall(text)[:1] not in ([], [NAME])
            if is_call_marker(first):
                found.append(first)
            elif first.startswith("<") or MARKER.search(trigger):
                found += [] if is_shared else [trigger, opener.strip().removesuffix("[")]
        return tuple(dict.fromkeys(filter(None, found)))

    def sketch(self) -> str:
        """Return an outline of one call, with "..." for the values."""
        match self.arguments:
            case Markup(before_key, before_value, after_value):
                arguments = f"{before_key}{KEY}{before_value}...{after_value}"
            case Json(quote):
                arguments = f"{{{KEY}:{quote}...{quote}}}" if quote else "{...}"
            case Python():
                arguments = f"{KEY}=..."
        return self.open + self.head + arguments + self.tail + self.close

    def trigger(self, opener: str) -> str:
        """Return the fixed text that starts calls, or "" if an answer might start the same way."""
        if self.is_fenced:
            return ""
        fixed = SLOT.split(opener + (self.envelope.before if self.envelope else self.head))[0]
        return fixed.strip() if len(re.sub(r"""[\s\[{"',;]""", "", fixed)) > 2 else ""

    @property
    def is_marked(self) -> bool:
        """Whether a marker starts the calls. If not, they count only at the start of a reply."""
        return bool(self.trigger(self.open))

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The texts accepted before the first call, since models often omit part of `open`."""
        others = (self.open.rstrip().removesuffix("["), "", self.separator or "")
        usable = [o for o in others if self.trigger(o) or not (self.is_marked or o.strip())]
        return tuple({words(opener): opener for opener in (self.open, *usable)}.values())


@dataclass(frozen=True)
class ToolFormat:
    name: str
    syntaxes: tuple[CallSyntax, ...]
    """The parser accepts all of these, and a grammar enforces the first."""
    aliases: tuple[str, ...] = ()
    """vLLM's names for this format."""
    source: str = "flag"
    outranks_template: bool = False
    """Whether models write the first syntax even though their templates render another."""

    @property
    def syntax(self) -> CallSyntax:
        return self.syntaxes[0]

    @cached_property
    def has_ids(self) -> bool:
        """Whether the model writes an id for each call."""
        return any(ID in each.head + each.tail for each in self.syntaxes)

    @cached_property
    def accepted(self) -> tuple[CallSyntax, ...]:
        """The syntaxes, and then those that models put together from parts of the first."""
        syntax = self.syntax
        found = list(self.syntaxes)
        if syntax.head.startswith(NAME) and syntax.head.count(NAME) > 1:
            found.append(replace(syntax, head=syntax.head.removeprefix(NAME)))
        before, after = syntax.open + syntax.frame[0], syntax.frame[1] + syntax.close
        opening, closing = "".join(words(before)[:1]), "".join(words(after)[-1:])
        if is_call_marker(opening) and not (syntax.envelope and "[" in words(syntax.open)):
            close = "]" + closing * bool(MARKER.fullmatch(closing))
            found.append(CallSyntax(_OBJECT, "}", open=f"{opening}[", separator=", ", close=close))
        return tuple(found)

    @cached_property
    def starts(self) -> tuple[str, ...]:
        """The texts at which a call may start inside an answer, even if its marker is lost."""
        found = [each.trigger(opener) for each in self.accepted for opener in each.openers]
        syntax = self.syntax
        for text in (syntax.open + syntax.head, syntax.head) if syntax.is_marked else ():
            if first := MARKER.match(text.lstrip()):
                found.append(SLOT.split(text.lstrip()[first.end() :])[0].strip())
        return tuple(dict.fromkeys(filter(None, found)))

    @cached_property
    def first_words(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(words(start)[0] for start in self.starts))

    @cached_property
    def opening_markers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(m for each in self.syntaxes for m in each.opening_markers))

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """The markers that start calls."""
        found = (each.trigger(opener) for each in self.syntaxes for opener in each.openers)
        return tuple(dict.fromkeys(filter(None, found)))
