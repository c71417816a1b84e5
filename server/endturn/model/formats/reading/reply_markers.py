"""Sort a format's markers by what they do in a reply, and find the model's tokens for them."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from endturn.model.formats.markers import MARKER, SLOT, MarkerTokens, pieces, words
from endturn.model.formats.output import Framing, OutputFormat, ReasoningFormat
from endturn.model.formats.tool_format import ToolFormat

_Texts = tuple[str, ...]
# A stop that is shorter than this would match too much ordinary text.
_MIN_STOP_LENGTH = 3


def marker_tokens(
    format: OutputFormat, added: Iterable[str], special: re.Pattern[str]
) -> MarkerTokens:
    """Return the special tokens, which are hidden, and the added tokens that the format uses."""
    texts = [*format.framing.opens, *format.framing.closes]
    if reasoning := format.reasoning:
        texts += reasoning.open, reasoning.close, reasoning.reopen
    if isinstance(format.tools, ToolFormat):
        texts += (each.sketch() + (each.separator or "") for each in format.tools.syntaxes)
    markup = "\0".join(texts)
    # Some vocabularies add plain words or runs of punctuation, which are not markers.
    used = [t for t in added if t in markup and re.search(r"\w", t) and re.search(r"[^\w\s]", t)]
    options = map(re.escape, sorted(used, key=len, reverse=True))
    return MarkerTokens(re.compile("|".join([special.pattern, *options])), special)


@dataclass(frozen=True, slots=True)
class ReplyMarkers:
    """The markers that a reader looks for. A stop is the literal text with which some start."""

    reasoning_opens: _Texts
    reasoning_close: _Texts
    answer_opens: _Texts
    answer_closes: _Texts
    message_ends: _Texts
    """Those of `answer_closes` that cannot be meant as text, so that they end a code block too."""
    headers: _Texts
    """The markers with a token that start an answer or a turn."""
    after_reasoning: _Texts
    """The markers with a token that cannot be part of reasoning, and so end it."""
    header_stops: _Texts
    header_end: str
    """The marker that ends every message's header, if headers have words between markers."""
    unended_header: _Texts
    """An answer's header without `header_end`."""
    call_stops: _Texts
    call_closes: _Texts
    answer_stops: _Texts
    reasoning_stops: _Texts


@functools.lru_cache(maxsize=256)
def reply_markers(
    tools: ToolFormat | None,
    reasoning: ReasoningFormat | None,
    framing: Framing,
    turn_header: str,
    token_regex: str | None,
) -> ReplyMarkers:
    """Sort the markers. `turn_header` is text that ends with the header of the model's turn."""
    pattern = re.compile(token_regex or "(?!)")

    def with_token(*markers: str) -> _Texts:
        return tuple(filter(pattern.search, markers))

    def stops(*markers: str) -> _Texts:
        # The shortest comes first, so that which one is seen does not depend on what has arrived.
        return tuple(sorted(dict.fromkeys(_stop(marker, pattern) for marker in markers), key=len))

    opens: _Texts = (reasoning.open,) if reasoning else ()
    close = (reasoning.close,) if reasoning else ()
    between = (reasoning.close, reasoning.reopen) if reasoning and reasoning.reopen else ()
    if reasoning and len(pieces(reasoning.open)) == 1 and pattern.match(reasoning.open):
        opens += stops(reasoning.open)  # Models omit a word that only labels the token.

    triggers, starts = (tools.triggers, tools.starts) if tools else ((), ())
    turn_headers = (turn_header[found.start() :] for found in pattern.finditer(turn_header))
    headers = with_token(*framing.opens, *(h for h in turn_headers if pattern.sub("", h).strip()))
    # Where a call is a message of its own, its header ends the reasoning as any other does.
    call_header = (tools.syntax.open + tools.syntax.head,) if tools else ()
    next_messages = (*between[1:], *triggers, *call_header) if between else ()
    after_reasoning = with_token(*framing.opens, *next_messages, *(starts if between else ()))
    # Other triggers that start as plain text does would slow down too many tokens of reasoning.
    tagged = (each for each in triggers if each[0] == "<" or pattern.match(each))

    header = words(framing.answer_open)
    has_headers = bool(between) and len(header) > 1 and MARKER.fullmatch(header[-1])
    endings = (s.tail + s.close for s in tools.syntaxes) if tools else ()
    closers = (piece.strip() for ending in endings for piece in pieces(ending))
    return ReplyMarkers(
        reasoning_opens=opens,
        reasoning_close=close,
        answer_opens=framing.opens,
        answer_closes=(*framing.closes, *between),
        message_ends=(*with_token(*framing.closes), *between),
        headers=headers,
        after_reasoning=after_reasoning,
        header_stops=stops(*framing.opens, *opens, *next_messages) if has_headers else (),
        header_end=header[-1] if has_headers else "",
        unended_header=with_token(" ".join(header[:-1])) if has_headers else (),
        call_stops=stops(*starts),
        call_closes=tuple(dict.fromkeys(filter(MARKER.match, closers))),
        reasoning_stops=stops(*close, *triggers[:1], *tagged, *after_reasoning),
        answer_stops=stops(*framing.closes, *between, *starts, *headers, *with_token(*opens)),
    )


def _stop(marker: str, tokens: re.Pattern[str]) -> str:
    """Return the text with which a marker starts, whatever whitespace the model puts in it."""
    marker = marker.strip()
    if token := tokens.match(marker):
        return token[0]
    first = words(marker)[0]
    unbroken = re.split(rf"\s|{SLOT.pattern}", marker)[0]
    return max(first, unbroken[:_MIN_STOP_LENGTH], key=len)
