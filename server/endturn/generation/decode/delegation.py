"""Read a reply with another project's parser, and lose none of its text if that parser fails."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from endturn.core.conversation import Tool
from endturn.model.formats.delegate import Delegate, DelegateParse, ParsedCalls, Step, other_words
from endturn.model.formats.schemas import retyped

log = logging.getLogger(__name__)

# Letters in the markers around a thought or an answer, where the template does not show them.
_MAX_FRAMING = 24


class DelegatedReply:
    """The thought and the answer stream until a call begins. Calls come from the whole reply."""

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
        """The text after the last that the parser gave back."""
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
        """The rest of the answer, and the calls. Unless all are sound, they are part of it."""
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
        """Streaming ends if the parser has skipped text, which may be a call that it rejects."""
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
            return answer, [(name, retyped(text, self._schemas[name])) for name, text in calls]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return "", []  # Both the calls and the schemas can be of any shape.


def _log_failure(error: Exception) -> None:
    # The message could quote the reply.
    log.warning(
        "A delegated parser raised %s, so a reply may come back as text.", type(error).__name__
    )
