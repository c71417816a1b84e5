"""Everything that is known about how a checkpoint writes its replies."""

from dataclasses import dataclass, field, replace
from typing import Literal

from endturn.model.formats.delegate import Delegate, DelegatedTools
from endturn.model.formats.tool_format import ToolFormat


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    open: str
    close: str
    """`open` and `close` are empty if an external parser finds the reasoning."""
    aliases: tuple[str, ...] = ()
    """vLLM's names for this format."""
    reopen: str = ""
    """The text that starts the next message, if a reply consists of several messages."""
    before_close: str = ""
    """The whitespace that the template writes before `close`."""
    source: str = "flag"


@dataclass(frozen=True, slots=True)
class Framing:
    """The markers around an answer, which are not part of it."""

    answer_open: str = ""
    answer_close: str = ""
    turn_close: str = ""
    """The text between an answer, or calls, and the end token."""
    other_opens: tuple[str, ...] = ()
    other_closes: tuple[str, ...] = ()
    """Variants that the parser accepts and that a grammar never enforces."""

    @property
    def opens(self) -> tuple[str, ...]:
        return _distinct(self.answer_open, *self.other_opens)

    @property
    def closes(self) -> tuple[str, ...]:
        return _distinct(self.answer_close, self.turn_close, *self.other_closes)

    def __bool__(self) -> bool:
        markers = self.answer_open, self.answer_close, self.turn_close
        return any((*markers, *self.other_opens, *self.other_closes))


@dataclass(frozen=True, slots=True)
class OutputFormat:
    tools: ToolFormat | DelegatedTools | None = None
    tools_refusal: str = ""
    """If `tools` is None, the error message that says why and what to do."""
    overridden: str = ""
    """The name of the tool format that the template shows, if a flag chose another."""
    reasoning: ReasoningFormat | None = None
    framing: Framing = field(default_factory=Framing)
    shows_tools: bool = True
    after_question: str = ""
    after_result: str = ""
    """The text between a user message, or a tool result, and the start of the reply."""
    delegate: Delegate | None = None
    """The external parser for delegated tools, and for reasoning that has no markers."""

    @property
    def delegates_reasoning(self) -> bool:
        return self.reasoning is not None and not self.reasoning.close

    def end_of_reasoning(self, *, to_answer: bool = False) -> str | None:
        """Return the text that makes the model stop reasoning, or None if it is not known.

        With `to_answer` the text also opens the answer, which may rule out a call.
        """
        if self.reasoning is None or self.delegates_reasoning:
            return None
        closing = self.reasoning.before_close + self.reasoning.close + self.reasoning.reopen
        return closing + self.framing.answer_open * to_answer

    def with_reasoning(self, reasoning: ReasoningFormat) -> "OutputFormat":
        return replace(
            self,
            reasoning=reasoning,
            after_question=up_to_reasoning(self.after_question, reasoning),
            after_result=up_to_reasoning(self.after_result, reasoning),
        )

    def may_reason_after(self, prompt: str) -> bool:
        """Whether any of the reply to this prompt could be read as reasoning."""
        reopens = self.reasoning and self.reasoning.reopen
        return bool(self.delegate or reopens) or self.reasoning_after(prompt) != "over"

    def reasoning_after(self, prompt: str) -> Literal["open", "possible", "over"]:
        """Return the state of reasoning at the end of a prompt. Earlier turns do not count."""
        if self.reasoning is None or self.delegates_reasoning:
            return "over"
        opening, closing = self.reasoning.open.strip(), self.reasoning.close.strip()
        if prompt.rstrip().endswith(opening):
            return "open"
        # A marker that closes every message does not show that the reasoning is over.
        if prompt.rstrip().endswith(closing) and closing not in self.framing.closes:
            return "over"
        if not self.after_question or (self.after_result and prompt.endswith(self.after_result)):
            return "possible"
        _, turn, prefill = prompt.rpartition(self.after_question)
        is_open = turn and prefill.lstrip().startswith(opening) and closing not in prefill
        return "open" if is_open else "possible"


def up_to_reasoning(text: str, reasoning: ReasoningFormat | None) -> str:
    return text.partition(reasoning.open.strip())[0] if reasoning and reasoning.open else text


def _distinct(*markers: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, markers)))
