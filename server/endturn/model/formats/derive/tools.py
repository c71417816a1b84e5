"""Derive the syntax of tool calls, from rendered calls or from an example in the prompt."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from endturn.model.chat import samples
from endturn.model.chat.samples import (
    ANSWER,
    ARGUMENTS,
    KEYS,
    PREFIX,
    TOOL_NAMES,
    SampleCalls,
    assistant,
)
from endturn.model.formats.derive.reasoning import without_reasoning
from endturn.model.formats.derive.turns import TurnRenderer
from endturn.model.formats.markers import ID, KEY, MARKER, NAME, TYPE, shared
from endturn.model.formats.output import Framing, ReasoningFormat, up_to_reasoning
from endturn.model.formats.reading.reply import ReplyReader
from endturn.model.formats.tool_format import (
    Arguments,
    CallSyntax,
    Json,
    Markup,
    Python,
    ToolFormat,
)

_LAST_VALUE = "qzValueLast"
_NUMBER = 4711
# This indentation leaks from the template. Models do not write it.
_STRAY_INDENT = re.compile(r"(?<=>) {2,}")
_TYPED = {"string": "a", "integer": 7, "number": 0.5, "boolean": True, "null": None}
_TYPED |= {"array": ["a"], "object": {"a": 1}}

_NAME = rf"""["']name["']\s*:(?!\s*["']{PREFIX})"""
_ARGUMENTS = r"""["'](arguments|parameters)["']\s*:"""
# The definitions of the sample tools look like example calls, so `_NAME` excludes their names.
_OBJECT = rf"\{{\{{?\s*(?:{_NAME}[^{{}}]{{1,60}}?{_ARGUMENTS}|{_ARGUMENTS}[^{{}}]{{1,60}}?{_NAME})"
_MARKED = re.compile(
    rf"((?:{MARKER.pattern})(?:\s|\\n)*|\b[A-Za-z_]{{4,}}(?=\[))(\[\s*)?{_OBJECT}",
)
_BARE = re.compile(rf"(```(?:json)?\s*)?(\[\s*)?{_OBJECT}")
_KEYWORD_CALLS = re.compile(r"\[\w+\(\w+=")


@dataclass(frozen=True, slots=True)
class CallProbe:
    """Renders sample calls in one shape, and derives their syntax from the output."""

    turns: TurnRenderer
    reasoning: ReasoningFormat | None
    framing: Framing
    shape: SampleCalls

    def syntax(self) -> CallSyntax | None:
        """Render two calls. Text that both have belongs to each call, and the rest to the list."""
        first, second = ({KEYS[0]: value, KEYS[1]: _LAST_VALUE} for value in ARGUMENTS)
        lead, text = self._render(first, second)
        for name, call_id in zip(TOOL_NAMES, samples.CALL_IDS, strict=True):
            text = text.replace(call_id, ID).replace(name, NAME)
        text = _STRAY_INDENT.sub("", text)
        if not (style := self._style(text)):
            return None
        arguments, pattern = style
        parts = re.split(pattern, text, flags=re.DOTALL)
        if len(parts) != self.shape.size + 1 or NAME not in parts[0] + parts[1]:
            return None
        if len(parts) == 2:
            return CallSyntax(parts[0], parts[1], arguments, separator=None, lead=lead)
        before, between, after = map(self.turns.lexer.atoms, parts)
        tail = shared(between, after)
        head = shared(before[::-1], between[len(tail) :][::-1])[::-1]
        return CallSyntax(
            "".join(head),
            "".join(tail),
            arguments,
            open="".join(before[: len(before) - len(head)]),
            separator="".join(between[len(tail) : len(between) - len(head)]),
            close="".join(after[len(tail) :]),
            lead=lead,
        )

    def round_trips(self, format: ToolFormat) -> bool:
        """Whether calls with values of every type are read back, with no text left over."""
        sent = samples.HARD_ARGUMENTS[: self.shape.size]
        reader = ReplyReader(tools=format, schemas=samples.SCHEMAS, framing=self.framing)
        reader.feed(self._render(*sent)[1])
        reader.finish(cut_off=False)
        calls: list[list[str]] = []
        for kind, text, *_ in reader.output.events:
            if kind == "abandon":
                return False
            if kind == "begin":
                calls.append([text, ""])
            else:
                calls[-1][1] += text
        if "".join(reader.output.content).strip():
            return False
        found = [(name, json.loads(arguments)) for name, arguments in calls]
        wanted = list(zip(TOOL_NAMES, sent, strict=False))
        # They are compared as JSON because 1 == True in Python.
        return json.dumps(found, sort_keys=True) == json.dumps(wanted, sort_keys=True)

    def _render(self, *arguments: dict[str, Any]) -> tuple[tuple[str, ...], str]:
        """Return the markers before the calls, and the calls as the model would write them."""
        turns, framing = self.turns, self.framing
        text = turns.calls(self.shape, self.shape.turn(arguments))
        header = up_to_reasoning(turns.prompt(tools=samples.TOOLS), self.reasoning)
        text = without_reasoning(turns.after_prompt(text, header), self.reasoning)
        lead = []
        for marker in (*framing.opens, *framing.closes, self.reasoning and self.reasoning.reopen):
            if marker and text.lstrip().startswith(marker.strip()):
                text = text.lstrip().removeprefix(marker.strip())
                lead.append(marker)
        if turns.has_end(text):
            text = turns.until_end(text).rstrip().removesuffix(framing.turn_close)
        else:
            text = text.removesuffix(turns.answer(assistant(ANSWER)).partition(ANSWER)[2])
        # A space may belong to the first word, but before a marker it is only layout.
        is_layout = not text.lstrip()[:1].isalpha()
        return tuple(lead), (text.lstrip() if is_layout else text.lstrip("\n")).rstrip()

    def _style(self, text: str) -> tuple[Arguments, str] | None:
        """Return the style of the arguments, and a regex for the arguments of one sample call."""
        found = re.search(
            f"(.*?){KEYS[0]}(.*?){ARGUMENTS[0]}(.*?){KEYS[1]}.*?{_LAST_VALUE}(.*)", text, re.DOTALL
        )
        if not found:
            return None
        before, assign, between, after = found.groups()
        members = f"{KEYS[0]}.*?{_LAST_VALUE}"
        if re.search(r'"\{\s*\\"\Z', before):  # This is JSON inside a string, as in the API.
            return Json(), rf'"\{{\s*\\"{members}\\"\s*\}}"'
        opening = re.search(r"""\{\s*["']?\Z""", before)
        if opening and (colon := re.fullmatch(r"""["']?\s*:\s*(\S+)""", assign)):
            quote = "" if colon[1] in "\"'" else colon[1]
            # A marker that also encloses numbers is no quote. It is markup, and has no type.
            if not (quote and self._written(_NUMBER).startswith(assign)):
                return Json(quote), rf"{re.escape(opening[0])}{members}{re.escape(colon[1])}\s*\}}"
        if re.search(r"\(\s*\Z", before) and re.fullmatch(r"""\s*[=:]\s*["']""", assign):
            return Python(), f"{members}."
        markup = self._markup(before, assign, between, after)
        if not markup.after_value.strip():
            return None
        close = '"' * markup.quotes_strings + markup.after_value.replace(KEY, KEYS[1])
        return markup, re.escape(markup.before_key) + members + re.escape(close)

    def _written(self, value: object) -> str:
        """Return what follows the key in a call with this one argument."""
        return self._render({KEYS[0]: value}, {})[1].partition(KEYS[0])[2]

    def _markup(self, before: str, assign: str, between: str, after: str) -> Markup:
        lexer, written = self.turns.lexer, self._written
        between, after = between.replace(KEYS[0], KEY), after.replace(KEYS[1], KEY)
        close = lexer.common_prefix(between, after)
        open = lexer.common_suffix(before, between[len(close) :])
        separator = between[len(close) : len(between) - len(open)]

        # A number shows which part of the text before a value depends on its type.
        before_number = written(_NUMBER).partition(str(_NUMBER))[0]
        quotes = assign == f'{before_number}"' and close.startswith('"')
        style = Markup(open, assign, close, separator, has_cdata="<![CDATA[" in written("<a>\n&"))
        if quotes:
            style = replace(style, before_value=assign[:-1], after_value=close[1:])
        elif before_number != assign:
            start = lexer.common_prefix(assign, before_number)
            end = lexer.common_suffix(assign[len(start) :], before_number[len(start) :])
            slots = {kind: written(value)[len(start) :] for kind, value in _TYPED.items()}
            types = tuple((kind, text.partition(end)[0]) for kind, text in slots.items() if end)
            style = replace(style, before_value=start + TYPE + end, types=types)
        inside = written([_LAST_VALUE]).removeprefix(assign).partition(_LAST_VALUE)[0]
        item = re.fullmatch(rf"(.*?){re.escape(open)}(\w+){re.escape(assign)}", inside, re.DOTALL)
        if item:
            style = replace(style, nesting=item[1], item=item[2])
        return replace(style, quotes_strings=quotes)


def call_probes(
    turns: TurnRenderer, reasoning: ReasoningFormat | None, framing: Framing
) -> list[CallProbe]:
    """Return a probe for each shape of call that the template renders, with garbled ones last."""
    sound: list[CallProbe] = []
    garbled: list[CallProbe] = []
    for shape in samples.call_shapes():
        text = turns.calls(shape, shape.turn())
        if all(value in text for value in ARGUMENTS[: shape.size]):
            # Garbled means that a dict was printed by Python's repr, or JSON was encoded twice.
            is_garbled = f"'{KEYS[0]}':" in text or f'\\"{KEYS[0]}' in text
            (garbled if is_garbled else sound).append(CallProbe(turns, reasoning, framing, shape))
    return sound + garbled


def marked_example(prompt: str) -> CallSyntax | None:
    """Derive a syntax from the prompt's example of a JSON call that follows a marker."""
    if not (found := _MARKED.search(prompt)):
        return None
    marker = found[1].replace("\\n", "\n")
    tag = marker.rstrip()
    close = f"{tag[0]}/{tag[1:]}"
    close = marker[len(tag) :] + close if close in prompt else ""
    head = _head(found[3] or found[4])
    if found[2]:
        return CallSyntax(head, "}", open=f"{marker}[", separator=", ", close=f"]{close}")
    return CallSyntax(marker + head, "}" + close, separator="\n")


def bare_example(prompt: str) -> CallSyntax | None:
    """Derive a syntax from the prompt's example of calls that make up the whole answer."""
    if _KEYWORD_CALLS.search(prompt):
        return CallSyntax("{name}(", ")", Python(), open="[", separator=", ", close="]")
    if not (found := _BARE.search(prompt)):
        return None
    syntax = CallSyntax(_head(found[3] or found[4]), "}")
    syntax = _listed(syntax) if found[2] else syntax
    return _fenced(syntax, found[1].strip()) if found[1] else syntax


def variants(syntax: CallSyntax) -> list[CallSyntax]:
    """Return a syntax, and then the other ways in which models write calls that have no marker."""
    if syntax.is_fenced:
        bare = CallSyntax(syntax.head, syntax.tail)
        fenced = (_fenced(each, fence) for each in variants(bare) for fence in ("```", "```json"))
        return list(dict.fromkeys([syntax, *fenced, *variants(bare)]))
    return [syntax] if syntax.is_marked or syntax.open.strip() else [syntax, _listed(syntax)]


def _listed(syntax: CallSyntax) -> CallSyntax:
    return replace(syntax, open="[", separator=", ", close="]")


def _fenced(syntax: CallSyntax, fence: str) -> CallSyntax:
    open, close = f"{fence}\n{syntax.open}", f"{syntax.close}\n```"
    return replace(syntax, open=open, close=close, is_fenced=True)


def _head(arguments_key: str) -> str:
    return f'{{"name": "{{name}}", "{arguments_key}": '
