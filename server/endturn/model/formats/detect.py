"""Work out a checkpoint's output format from what it declares and what its template renders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from transformers import PreTrainedTokenizerBase

from endturn.model.chat import samples
from endturn.model.chat.template import QUESTION, ChatTemplate, user
from endturn.model.formats import declared
from endturn.model.formats.calls import ToolFormat
from endturn.model.formats.delegate import Delegate, DelegatedTools
from endturn.model.formats.reasoning import REASONING_FORMATS, ReasoningFormat
from endturn.model.formats.tools import TOOL_FORMATS

_Format = TypeVar("_Format", bound=ToolFormat | ReasoningFormat)

_DECLARED = "hf"  # vLLM's name for the checkpoint's response_template.
TOOL_NAMES, REASONING_NAMES = (
    frozenset({_DECLARED, *(name for each in formats for name in (each.name, *each.aliases))})
    for formats in (TOOL_FORMATS, REASONING_FORMATS)
)

_OTHER_TEMPLATE = (
    "Start the server with --chat-template and a template that shows them, such as chatml-tools."
)
_NOT_UNDERSTOOD = (
    "the format of this model's tool calls is not understood. Start the server with "
    "--tool-call-parser and its name, or with --chat-template chatml-tools."
)


@dataclass(frozen=True, slots=True)
class OutputFormat:
    tools: ToolFormat | DelegatedTools | None = None
    tools_refusal: str = ""
    """When `tools` is None: why, and what to do."""
    overridden: str = ""
    """The tool format that the template shows, where another is used."""
    reasoning: ReasoningFormat | None = None
    shows_calls: bool = False
    """The template renders past tool calls and their results."""
    arguments_as_text: bool = False
    """The template wants a past call's arguments as a JSON string, not a dict."""
    null_content: bool = False
    """The template shows past calls only if their message's content is None, not ""."""
    after_question: str = ""
    after_result: str = ""
    """What the template writes from each kind of message up to the reply."""
    delegate: Delegate | None = None
    """It reads delegated tools, and reasoning that has no markers."""

    @property
    def shows_tools(self) -> bool:
        return self.tools_refusal in ("", _NOT_UNDERSTOOD)

    @property
    def delegates_reasoning(self) -> bool:
        return self.reasoning is not None and not self.reasoning.close

    def with_reasoning(self, reasoning: ReasoningFormat) -> "OutputFormat":
        return replace(
            self,
            reasoning=reasoning,
            after_question=_up_to_thought(self.after_question, reasoning),
            after_result=_up_to_thought(self.after_result, reasoning),
        )

    def thought_after(self, prompt: str) -> Literal["open", "possible", "over"]:
        """How a prompt leaves the thought. Only the text of the reply's own turn counts."""
        if self.reasoning is None or self.delegates_reasoning:
            return "over"
        opening, closing = self.reasoning.open.strip(), self.reasoning.close.strip()
        if prompt.rstrip().endswith(opening):
            return "open"
        if prompt.rstrip().endswith(closing):
            return "over"
        if not self.after_question or (self.after_result and prompt.endswith(self.after_result)):
            return "possible"
        _, turn, prefill = prompt.rpartition(self.after_question)
        is_open = turn and prefill.lstrip().startswith(opening) and closing not in prefill
        return "open" if is_open else "possible"


@dataclass(frozen=True, slots=True)
class _Rendering:
    """What a template makes of sample calls in one shape, from the question on."""

    text: str
    with_results: str
    count: int
    as_text: bool
    null_content: bool


def detect_format(
    template: ChatTemplate | None,
    tokenizer: PreTrainedTokenizerBase,
    *,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> OutputFormat:
    """What the checkpoint declares comes first, then what its template shows.

    A format's own name overrides that. So does an alias, unless the template shows only some other
    format: vLLM may mean more by the name than we do. Any other name is left to the caller.
    """
    stated_tools = _named(tool_parser, TOOL_FORMATS)
    reasoning = next(iter(_named(reasoning_parser, REASONING_FORMATS)), None)
    if (spec := tokenizer.response_template) and not (stated_tools and reasoning):
        response_template = declared.load(spec)
        stated_tools = stated_tools or declared.declared_tools(response_template)
        reasoning = reasoning or declared.declared_reasoning(response_template)
    if template is None:
        refusal = f"this model has no chat template to show it tools. {_OTHER_TEMPLATE}"
        return OutputFormat(tools_refusal=refusal, reasoning=reasoning)

    if reasoning and reasoning_parser in reasoning.aliases:
        reasoning = _shown_reasoning(template, reasoning) or reasoning
    reasoning = reasoning or _shown_reasoning(template)
    prompt = template.probe([user(QUESTION)], tools=samples.TOOLS, add_generation_prompt=True) or ""
    after_question = _up_to_thought(prompt.rpartition(QUESTION)[2], reasoning)
    renderings = _render_calls(template, after_question)
    shown, rendering = _first_understood([*stated_tools, *TOOL_FORMATS], renderings)
    tools = _choose_tools(stated_tools, shown, tool_parser)
    overridden = shown.name if shown and shown is not tools else ""
    if not (tools or renderings) and (not tool_parser or tool_parser in TOOL_NAMES):
        tools = _described_in(prompt)
    if tools and tools.spelling and rendering and rendering.count == 1:
        tools = replace(tools, spelling=replace(tools.spelling, separator=None))

    refusal = "" if tools else _NOT_UNDERSTOOD
    if samples.TOOL_NAMES[0] not in prompt:
        refusal = f"this model's chat template would drop the tools. {_OTHER_TEMPLATE}"
    rendering = rendering or _Rendering("", "", 0, as_text=False, null_content=False)
    return OutputFormat(
        tools=None if refusal else tools,
        tools_refusal=refusal,
        overridden=overridden,
        reasoning=reasoning,
        shows_calls=samples.RESULT in rendering.with_results,
        arguments_as_text=rendering.as_text,
        null_content=rendering.null_content,
        after_question=after_question,
        after_result=_up_to_thought(_after(samples.RESULT, rendering.with_results), reasoning),
    )


def _named(name: str | None, formats: Sequence[_Format]) -> list[_Format]:
    return [each for each in formats if name in (each.name, *each.aliases)]


def _first_understood(
    formats: list[ToolFormat], renderings: list[_Rendering]
) -> tuple[ToolFormat | None, _Rendering | None]:
    """A template may garble a shape that it does not refuse, so the calls must read back."""
    for format in formats:
        for rendering in renderings:
            if declared.reads_sample(format, rendering.text):
                return format, rendering
    return None, next(iter(renderings), None)


def _choose_tools(
    stated: list[ToolFormat], shown: ToolFormat | None, name: str | None
) -> ToolFormat | None:
    if not stated or shown in stated:
        return shown
    is_sure = shown and shown.spelling and shown.spelling.is_marked
    return shown if is_sure and name in stated[0].aliases else stated[0]


def _described_in(prompt: str) -> ToolFormat | None:
    """A template that renders no calls may still tell the model which marker to use."""
    return next((format for format in TOOL_FORMATS if format.start.search(prompt)), None)


def _shown_reasoning(template: ChatTemplate, *first: ReasoningFormat) -> ReasoningFormat | None:
    # Many templates never render a thought, and name its markers only to cut past ones out.
    text = template.source + template.tool_source + (samples.render_reasoning(template) or "")
    for format in (*first, *REASONING_FORMATS):
        if format.open.strip() in text or (format.close in text and not format.reopen):
            return format
    return None


def _render_calls(template: ChatTemplate, after_question: str) -> list[_Rendering]:
    found = []
    for chat, results, as_text, null_content in samples.call_shapes():
        count = len(results)
        text = _after(QUESTION, template.probe(chat, tools=samples.TOOLS))
        if all(value in text for value in samples.ARGUMENTS[:count]):
            answered = template.probe(
                chat + results, tools=samples.TOOLS, add_generation_prompt=True
            )
            reply = text.removeprefix(after_question)
            found.append(_Rendering(reply, answered or "", count, as_text, null_content))
    return found


def _after(sample: str, text: str | None) -> str:
    return text.rpartition(sample)[2] if text and sample in text else ""


def _up_to_thought(text: str, reasoning: ReasoningFormat | None) -> str:
    return text.partition(reasoning.open.strip())[0] if reasoning and reasoning.open else text
