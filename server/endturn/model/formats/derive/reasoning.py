"""Derive the markers around a model's reasoning and around its answer."""

import re
from collections.abc import Iterator
from dataclasses import replace

from endturn.model.chat import samples
from endturn.model.chat.samples import ANSWER, PREFIX, QUESTION, REASONING, assistant
from endturn.model.formats.derive.turns import TurnRenderer
from endturn.model.formats.markers import MARKER, shared
from endturn.model.formats.named import REASONING_FORMATS
from endturn.model.formats.output import Framing, ReasoningFormat, up_to_reasoning
from endturn.model.formats.reading.reply import ReplyReader

DERIVED = "derived"
_REASONING_WORD = re.compile(r"think|thought|reason", re.IGNORECASE)
_ANSWER_TAG = re.compile(r"<(answer|response)>")
_OPPOSITES = (("begin", "end"), ("start", "end"), ("BEGIN", "END"), ("START", "END"))


def rendered_reasoning(turns: TurnRenderer) -> tuple[ReasoningFormat, str] | None:
    """Return the reasoning format that the template renders, and the marker opening the answer."""
    for text, prompt in _reasoning_samples(turns):
        before, _, after = text.partition(REASONING)
        between = after.partition(PREFIX)[0]
        open = turns.after_prompt(before, prompt).lstrip() or _last_tag(turns, before, between)
        header = before[: before.rindex(open.strip())].rstrip()
        if turns.answer(assistant(ANSWER)).partition(ANSWER)[0].rstrip().endswith(open.strip()):
            # The rendering has no opening marker, so only the prompt can have one.
            open, header = turns.after_prompt(prompt, before).lstrip(), before.rstrip()
        if not (open and (close := _first_tag(turns, between, open))):
            continue
        space, _, rest = between.partition(close)
        reopen = _reopening(turns, header, rest)
        format = ReasoningFormat(DERIVED, open, close, (), reopen, space, "template")
        is_answered = after.startswith(between + ANSWER)
        answer_open = rest.removeprefix(reopen).lstrip() if is_answered else ""
        if _reads_back(
            format, answer_open, open + REASONING + space + close + reopen + answer_open
        ):
            return format, answer_open
    return None


def _reasoning_samples(turns: TurnRenderer) -> Iterator[tuple[str, str]]:
    """Yield turns that start with reasoning, and their prompts. Some show it only beside calls."""
    for variables in ({}, samples.THINKING_ON):
        for turn in samples.reasoning_turns():
            if _starts_with_reasoning(text := turns.answer(turn, variables=variables)):
                yield text, turns.prompt(variables=variables)
        for shape in samples.call_shapes(counts=(1,)):
            text = turns.calls(shape, shape.turn() | samples.REASONING_FIELDS, variables=variables)
            if _starts_with_reasoning(text):
                yield text, turns.prompt(variables=variables, tools=samples.TOOLS)


def _starts_with_reasoning(text: str) -> bool:
    before, found, _ = text.partition(REASONING)
    # A template that does not know a form of content may print it raw.
    return bool(found) and PREFIX not in before and not before.endswith(("': '", '": "'))


def _last_tag(turns: TurnRenderer, before: str, following: str) -> str:
    """Return the last tag in `before`. It is the opening marker if the prompt has it too."""
    atoms = turns.lexer.atoms(before)
    markers = [i for i, atom in enumerate(atoms) if turns.lexer.is_marker(atom)]
    if not markers:
        return ""
    start = markers[-1]
    if start - 2 in markers and (word := atoms[start - 1]).isidentifier() and word in following:
        start -= 2
    return "".join(atoms[start:])


def _first_tag(turns: TurnRenderer, between: str, open: str) -> str:
    """Return the closing marker, which is the text after the reasoning up to its first tag."""
    lexer, text = turns.lexer, between.strip()
    atoms = lexer.atoms(text)
    first = next((i for i, atom in enumerate(atoms) if lexer.is_marker(atom)), None)
    if first is None:
        return text
    unit = lexer.units("".join(atoms[first:]))[0]
    is_tag = unit != atoms[first] and atoms[first + 1] in open
    return "".join(atoms[:first]) + (unit if is_tag else atoms[first])


def _reopening(turns: TurnRenderer, header: str, rest: str) -> str:
    """Return the text after the reasoning that repeats the end of the turn's header."""
    atoms = turns.lexer.atoms(rest)
    starts = ("".join(atoms[:size]) for size in range(len(atoms), 0, -1))
    return next((s for s in starts if turns.lexer.has_marker(s) and header.endswith(s.strip())), "")


def _reads_back(format: ReasoningFormat, answer_open: str, text: str) -> bool:
    reader = ReplyReader(reasoning=format, framing=Framing(answer_open))
    reader.feed(text + ANSWER)
    reader.finish(cut_off=False)
    found = reader.output.reasoning, reader.output.content
    return ["".join(parts).strip() for parts in found] == [REASONING, ANSWER]


def mentioned_reasoning(turns: TurnRenderer, *first: ReasoningFormat) -> ReasoningFormat | None:
    """Find reasoning markers in the template's source or the vocabulary.

    Many templates render no past reasoning, and use its markers only to open or to remove it.
    """
    text = turns.template.source + turns.template.tool_source
    for known in (*first, *REASONING_FORMATS):
        if known.open.strip() in text or (known.close in text and not known.reopen):
            return replace(known, source="template text")
    written, added = list(dict.fromkeys(MARKER.findall(text))), list(turns.added_tokens)
    for source, opens in (("template text", written), ("vocabulary", added)):
        for open in filter(_REASONING_WORD.search, opens):
            closes = [f"{open[:at]}/{open[at:]}" for at in (1, 2)]
            closes += [open.replace(a, b) for a, b in _OPPOSITES if a in open]
            if close := next((c for c in closes if c in written or c in added), None):
                return ReasoningFormat(DERIVED, open, close, source=source)
    return None


def without_reasoning(text: str, reasoning: ReasoningFormat | None) -> str:
    """Remove the empty reasoning block with which a template may start a turn."""
    if not (reasoning and reasoning.close):
        return text
    before, found, rest = text.partition(reasoning.close)
    if found and PREFIX not in before:
        return rest.lstrip().removeprefix(reasoning.reopen.strip())
    return text.lstrip().removeprefix(reasoning.open.strip()) if reasoning.open in text else text


def rendered_framing(
    turns: TurnRenderer, reasoning: ReasoningFormat | None, after_reasoning: str
) -> Framing:
    """Return the markers that the template writes around an answer."""
    before, found, after = turns.answer(assistant(ANSWER)).partition(ANSWER)
    if not found:
        return Framing()
    header = up_to_reasoning(turns.prompt(), reasoning)
    alone = without_reasoning(turns.after_prompt(before, header), reasoning).lstrip()
    opens = list(dict.fromkeys(filter(None, (after_reasoning, alone))))
    # If no end token follows an answer, the text after it belongs to the next message.
    close = turns.until_end(after).rstrip() if turns.has_end(after) else ""
    close = close if turns.lexer.has_marker(close) else ""
    turn_close = ""
    calls = samples.render_calls(turns.template)
    if close and calls:
        ending = turns.until_end(calls[0].rpartition(PREFIX)[2]).rstrip()
        units = (turns.lexer.units(text)[::-1] for text in (close, ending))
        turn_close = "".join(shared(*units)[::-1])
    answer_close = close.removesuffix(turn_close).rstrip()
    framing = Framing("".join(opens[:1]), answer_close, turn_close, tuple(opens[1:]))

    source = turns.template.source
    tag = reasoning and _ANSWER_TAG.search(source)
    # The prompt may ask for answer tags that past answers lack. Tags that wrap a tool result do not
    # count.
    if (
        tag
        and f"</{tag[1]}>" in source
        and not (calls and tag[0] in (calls[1] or "").partition(QUESTION)[2])
    ):
        return replace(framing, other_opens=(*opens[1:], tag[0]), other_closes=(f"</{tag[1]}>",))
    return framing
