"""Choose a checkpoint's formats from its template, its `response_template` and the flags."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from transformers import PreTrainedTokenizerBase

from endturn.model.chat import samples
from endturn.model.chat.samples import QUESTION
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats import declared
from endturn.model.formats.delegate import Delegate, DelegatedTools
from endturn.model.formats.derive.reasoning import (
    DERIVED,
    mentioned_reasoning,
    rendered_framing,
    rendered_reasoning,
)
from endturn.model.formats.derive.tools import (
    CallProbe,
    bare_example,
    call_probes,
    marked_example,
    variants,
)
from endturn.model.formats.derive.turns import TurnRenderer
from endturn.model.formats.markers import words
from endturn.model.formats.named import FRAMINGS, REASONING_FORMATS, TOOL_FORMATS
from endturn.model.formats.output import Framing, OutputFormat, ReasoningFormat, up_to_reasoning
from endturn.model.formats.tool_format import CallSyntax, ToolFormat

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


def detect_format(
    template: ChatTemplate | None,
    tokenizer: PreTrainedTokenizerBase,
    end_tokens: Collection[str],
    *,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> OutputFormat:
    """Return the checkpoint's formats for tool calls and reasoning.

    A format that survives a round trip through the template wins, then a declared one, then one
    that the template mentions. A flag with a format's own name overrides all three. So does an
    alias, unless the template shows a different format, since vLLM's name may cover more than ours.
    Any other name is left for the caller to resolve.
    """
    spec = tokenizer.response_template
    if template is None:
        reasoning = next(iter(_named(reasoning_parser, REASONING_FORMATS)), None)
        if spec and not reasoning:
            reasoning = declared.declared_reasoning(declared.load(spec))
        refusal = f"this model has no chat template to show it tools. {_OTHER_TEMPLATE}"
        return OutputFormat(tools_refusal=refusal, reasoning=reasoning, shows_tools=False)

    turns = TurnRenderer(template, tokenizer.get_added_vocab(), end_tokens)
    shown_reasoning, answer_open = rendered_reasoning(turns) or (None, "")
    stated_reasoning = _named(reasoning_parser, REASONING_FORMATS)
    found = shown_reasoning and _with_known_name(shown_reasoning)
    if spec and not found and not stated_reasoning:
        found = declared.declared_reasoning(declared.load(spec))
    if not found and (mentioned := mentioned_reasoning(turns, *stated_reasoning)):
        found = _with_known_name(mentioned)
    framing = rendered_framing(turns, found, answer_open)
    reasoning = _choose_reasoning(stated_reasoning, found, reasoning_parser)

    prompt = samples.render_tools_prompt(template)
    probes = call_probes(turns, found, framing)
    shown, probe = _derive_tools(probes, prompt)
    stated = _named(tool_parser, TOOL_FORMATS)
    tools: ToolFormat | DelegatedTools | None = _choose_tools(stated, shown, tool_parser)
    overridden = shown.name if shown and shown is not tools else ""
    if spec and (not tools or tool_parser == _DECLARED):
        tools = declared.declared_tools(declared.load(spec)) or tools
    if not tools and (not tool_parser or tool_parser in TOOL_NAMES):
        tools = _asked_for(prompt, renders_calls=bool(probes))

    shows_tools = samples.TOOL_NAMES[0] in prompt
    refusal = "" if tools else _NOT_UNDERSTOOD
    if not shows_tools:
        tools, refusal = None, f"this model's chat template would drop the tools. {_OTHER_TEMPLATE}"
    answered = ""
    if probe:
        called = probe.shape.turn(), *probe.shape.results()
        answered = turns.render(*called, tools=samples.TOOLS, add_generation_prompt=True)
    return OutputFormat(
        tools=tools,
        tools_refusal=refusal,
        overridden=overridden,
        reasoning=reasoning,
        framing=_with_known_framing(framing, reasoning),
        shows_tools=shows_tools,
        after_question=up_to_reasoning(prompt.rpartition(QUESTION)[2], reasoning),
        after_result=up_to_reasoning(answered.rpartition(samples.RESULT)[2], reasoning),
        delegate=(
            Delegate(tools.parser, "", reads_reasoning=False, leaks_calls=False)
            if isinstance(tools, DelegatedTools)
            else None
        ),
    )


def _named(name: str | None, formats: Sequence[_Format]) -> list[_Format]:
    return [each for each in formats if name in (each.name, *each.aliases)]


def _with_known_name(format: ReasoningFormat) -> ReasoningFormat:
    for known in REASONING_FORMATS:
        if words(known.open + known.close) == words(format.open + format.close):
            return replace(format, name=known.name, aliases=known.aliases)
    return format


def _choose_reasoning(
    stated: list[ReasoningFormat], found: ReasoningFormat | None, name: str | None
) -> ReasoningFormat | None:
    is_overridden = stated and not (found and name in (found.name, *stated[0].aliases))
    return stated[0] if is_overridden else found


def _with_known_framing(framing: Framing, reasoning: ReasoningFormat | None) -> Framing:
    if not (reasoning and (known := FRAMINGS.get(reasoning.name))):
        return framing
    opens, closes = (*framing.other_opens, *known.opens), (*framing.other_closes, *known.closes)
    return replace(framing, other_opens=opens, other_closes=closes) if framing else known


def _derive_tools(
    probes: list[CallProbe], prompt: str
) -> tuple[ToolFormat | None, CallProbe | None]:
    """Return the first syntax whose calls read back, as templates may garble a shape silently."""
    for probe in probes:
        syntax = probe.syntax()
        if syntax and probe.round_trips(ToolFormat(DERIVED, (syntax,))):
            return _with_other_syntaxes(syntax, probe, prompt), probe
    return None, next(iter(probes), None)


def _with_other_syntaxes(syntax: CallSyntax, probe: CallProbe, prompt: str) -> ToolFormat:
    """Add the variants that the prompt describes or that a matching named format lists."""
    syntaxes = variants(syntax)
    trigger, described = syntax.trigger(syntax.open), marked_example(prompt)
    if not described and trigger and words(trigger)[0] not in prompt:
        described = bare_example(prompt)
    if described and described.trigger(described.open) != trigger:
        # Unmarked calls may be only how past calls are recorded, not what the model writes.
        syntaxes.insert(len(syntaxes) if syntax.is_marked else 0, described)
    for known in TOOL_FORMATS:
        # The reader forgives a lost or foreign marker, so a round trip alone proves too little.
        is_alike = _outline(syntax) in map(_outline, known.syntaxes)
        may_match = is_alike and (known.syntax.is_marked or not syntaxes[0].is_marked)
        if may_match and probe.round_trips(known):
            ours, theirs = tuple(syntaxes), known.syntaxes
            both = theirs + ours if known.outranks_template else ours + theirs[1:]
            return replace(known, syntaxes=both, source="template")
    return ToolFormat(DERIVED, tuple(syntaxes), source="template")


def _outline(syntax: CallSyntax) -> tuple[set[str], bool]:
    """Return the markers before a call's arguments, and whether its name is outside the JSON."""
    tags = {word for word in words(syntax.open + syntax.head) if word[0] in "<[" and word[1:]}
    return tags, syntax.envelope is None


def _choose_tools(
    stated: list[ToolFormat], shown: ToolFormat | None, name: str | None
) -> ToolFormat | None:
    if not stated or (shown and name in (shown.name, *shown.aliases)):
        return shown
    return shown if shown and shown.syntax.is_marked and name in stated[0].aliases else stated[0]


def _asked_for(prompt: str, *, renders_calls: bool) -> ToolFormat | None:
    """Return the format that the prompt asks for, for a template whose calls do not read back."""
    described = marked_example(prompt)
    if not (described or renders_calls) and (mentioned := _mentioned(prompt)):
        return replace(mentioned, source="prompt")
    if not (described := described or bare_example(prompt)):
        return None
    same = (f for f in TOOL_FORMATS if words(f.syntax.sketch()) == words(described.sketch()))
    syntaxes = tuple(variants(described))
    return replace(next(same, ToolFormat(DERIVED, ())), syntaxes=syntaxes, source="prompt")


def _mentioned(prompt: str) -> ToolFormat | None:
    """Return the named format whose markers best match the prompt. Several share a first one."""

    def fit(format: ToolFormat) -> tuple[int, int]:
        tags = {word for word in words(format.syntax.sketch()) if word[0] == "<"}
        return -sum(tag not in prompt for tag in tags), len(tags)

    named = (
        format
        for format in TOOL_FORMATS
        if any(words(trigger)[0] in prompt for trigger in format.triggers if trigger[0] in "<[")
    )
    return max(named, key=fit, default=None)
