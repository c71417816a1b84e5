"""Read a reply with an external parser, and lose none of its text if that parser fails."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from endturn.core.conversation import Tool
from endturn.model.formats.delegate import Delegate, DelegateParse, ParsedCalls, Step, other_words
from endturn.model.formats.reading.call_reader import offered_name
from endturn.model.formats.schemas import retyped

log = logging.getLogger(__name__)

# A parser may drop this many letters as markers that the template does not show.
_MAX_FRAMING = 24


class DelegatedReply:
    """Streams reasoning and answer until a call begins, then parses calls from the whole reply."""

    def __init__(
        self,
        delegate: Delegate,
        prompt_tail: str,
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
    ) -> None:
        self._delegate = delegate
        self._schemas = {tool.name: tool.schema for tool in tools}
        self._holds_answer = bool(tools) and delegate.leaks_calls
        self._pieces: list[str] = []
        self._answer: list[str] = []
        self._unreturned: list[str] = []
        """The text that the parser has been fed since the last text that it returned."""
        self._parse: DelegateParse | None = None
        self._streams = True
        self._has_reasoned = False
        try:
            offered = [tool.as_dict() for tool in tools]
            self._parse = delegate.parser.start(prompt_tail, offered, variables)
        except Exception as error:
            _log_failure(error)
            self._streams = False

    def feed(self, text: str, *, last: bool = False) -> Step:
        self._pieces.append(text)
        self._unreturned.append(text)
        if self._parse is None or not self._streams or not (text or last):
            return Step()
        try:
            step = self._parse.step(text, last=last)
        except Exception as error:
            _log_failure(error)
            step = Step(calling=True)
        reasoning, content = self._accept(step.reasoning), self._accept(step.content)
        self._streams &= not step.calling
        self._has_reasoned |= bool(reasoning)
        self._answer.append(content)
        return Step(reasoning, "" if self._holds_answer else content, not self._streams)

    def finish(self, *, cut_off: bool) -> tuple[str, ParsedCalls]:
        """Return the rest of the answer and the calls. If one is malformed, all stay text."""
        streamed = "".join(self._answer)
        sent = "" if self._holds_answer else streamed
        answer, calls = ("", []) if cut_off else self._read_whole()
        if calls:
            sent, answer = sent.strip(), answer.strip()
            return answer[len(sent) :] if answer.startswith(sent) else "", calls
        rest = "".join(self._unreturned)
        # A parser that has given no answer may have swallowed it, however short it is.
        is_empty_turn = self._has_reasoned and rest.strip() in self._delegate.sample_turn
        is_framing = self._is_framing(rest) if streamed else is_empty_turn
        return streamed[len(sent) :] + ("" if is_framing else rest), []

    def _accept(self, returned: str) -> str:
        """Pass on the parser's output, but stop streaming if it skipped what may be a bad call."""
        if not (returned and self._streams):
            return ""
        skipped, found, rest = "".join(self._unreturned).partition(returned)
        if found and not self._is_framing(skipped):
            self._streams = False
            return ""
        if found:
            self._unreturned = [rest]
        return returned

    def _is_framing(self, text: str) -> bool:
        sample = self._delegate.sample_turn
        if text.strip() in sample:
            return True
        may_be_unshown = self._delegate.reads_reasoning and self._streams
        return may_be_unshown and len("".join(other_words(text, sample))) <= _MAX_FRAMING

    def _read_whole(self) -> tuple[str, ParsedCalls]:
        if self._parse is None or not self._schemas:
            return "", []
        try:
            answer, calls = self._parse.whole("".join(self._pieces))
        except Exception as error:
            _log_failure(error)
            return "", []
        try:
            named = [(offered_name(name, self._schemas), text) for name, text in calls]
            return answer, [(n, retyped(text, self._schemas.get(n, {}))) for n, text in named]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return "", []  # The calls or the schemas may be malformed.


def _log_failure(error: Exception) -> None:
    # Only the type is logged, since the message could quote the reply.
    log.warning(
        "A delegated parser raised %s, so a reply may come back as text.", type(error).__name__
    )
