"""A tool-call format as plain data. One parser and one grammar builder read it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from endturn.model.formats.markers import KEY, NAME, SLOT, words

_MEMBER = r"""\s*["']\w+["']\s*:\s*(?:"[^"]*"|'[^']*'|[\w{}]+?)\s*"""
_ENVELOPE_HEAD = re.compile(rf"""(.*?)\{{((?:{_MEMBER},)*\s*["'](\w+)["']\s*:\s*)""", re.DOTALL)
_ENVELOPE_TAIL = re.compile(rf"((?:\s*,{_MEMBER})*)\s*(?<!\{{id)(?<!\{{index)\}}(.*)", re.DOTALL)
_NAME_KEY = re.compile(rf"""(\w+)["']\s*:\s*["']{re.escape(NAME)}["']""")


class CallEvent(NamedTuple):
    kind: Literal["begin", "arguments", "end", "abandon"]
    text: str = ""
    """The tool's name at `begin`, and a fragment of JSON at `arguments`."""


@dataclass(frozen=True, slots=True)
class Json:
    """Arguments as one object."""

    quote: str = ""
    """If set, keys are bare, and strings stand unescaped between two of these."""


@dataclass(frozen=True, slots=True)
class Python:
    """Arguments as `key=literal`, with commas between."""


@dataclass(frozen=True, slots=True)
class Markup:
    """Arguments as tagged text, in which "1" and 1 look the same."""

    before_key: str
    before_value: str
    """It may have a slot for the value's type."""
    after_value: str
    """It may have a slot for the key."""
    separator: str = ""
    types: tuple[tuple[str, str], ...] = ()
    """JSON Schema's types, each with the word that fills the slot."""
    quotes_strings: bool = False
    item: str = ""
    """If set, objects and lists are markup too, and this is the key of a list's items."""
    nesting: str = ""
    """What stands before the first member of such a value."""
    has_cdata: bool = False
    """A string may be wrapped as XML's character data."""


Arguments = Json | Python | Markup


class Envelope(NamedTuple):
    """A JSON object that holds both the name and the arguments, in any order."""

    before: str
    after: str
    name_key: str
    arguments_key: str
    keys: frozenset[str]


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `open`, then `head`, arguments and `tail` for each, then `close`."""

    head: str
    tail: str = ""
    arguments: Arguments = Json()
    open: str = ""
    separator: str | None = ""
    """None where a turn holds only one call."""
    close: str = ""
    lead: tuple[str, ...] = ()
    """The framing of an empty answer, where the template writes one before calls."""

    @cached_property
    def envelope(self) -> Envelope | None:
        head, tail = _ENVELOPE_HEAD.fullmatch(self.head), _ENVELOPE_TAIL.fullmatch(self.tail)
        if not (head and tail and (name := _NAME_KEY.search(head[2] + tail[1]))):
            return None
        keys = re.findall(r"""(\w+)["']\s*:""", head[2] + tail[1])
        return Envelope(head[1], tail[2], name[1], head[3], frozenset(keys))

    def sketch(self) -> str:
        """One call, for a person to read."""
        match self.arguments:
            case Markup(before_key, before_value, after_value):
                arguments = f"{before_key}{KEY}{before_value}...{after_value}"
            case Json(quote):
                arguments = f"{{{KEY}:{quote}...{quote}}}" if quote else "{...}"
            case Python():
                arguments = f"{KEY}=..."
        return self.open + self.head + arguments + self.tail + self.close

    def trigger(self, opener: str) -> str:
        """The fixed text that calls begin with. Empty if any answer might begin so."""
        fixed = SLOT.split(opener + (self.envelope.before if self.envelope else self.head))[0]
        return fixed.strip() if len(re.sub(r"""[\s\[{"',;]""", "", fixed)) > 2 else ""

    @property
    def is_marked(self) -> bool:
        """Otherwise calls are told from an answer only by standing at its start."""
        return bool(self.trigger(self.open))

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """What may stand before the first call. Models leave out what they can."""
        others = (self.open.rstrip().removesuffix("["), "", self.separator or "")
        usable = [o for o in others if self.trigger(o) or not (self.is_marked or o.strip())]
        return tuple({words(opener): opener for opener in (self.open, *usable)}.values())


@dataclass(frozen=True)
class ToolFormat:
    name: str
    syntaxes: tuple[CallSyntax, ...]
    """All are read, and a grammar enforces the first."""
    aliases: tuple[str, ...] = ()
    """vLLM's names for it."""
    source: str = "flag"
    outranks_template: bool = False
    """Models write its first spelling, although their templates render another."""

    @property
    def syntax(self) -> CallSyntax:
        return self.syntaxes[0]

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        found = (each.trigger(opener) for each in self.syntaxes for opener in each.openers)
        return tuple(dict.fromkeys(filter(None, found)))
