"""Decide how much of a reply vLLM's parsers read. Ours are faster, and can always be enforced."""

import re
from dataclasses import replace

from endturn.engines.vllm.text.parsers import VllmParser
from endturn.errors import SetupError
from endturn.model.chat import samples
from endturn.model.chat.template import ANSWER, QUESTION
from endturn.model.checkpoint import Checkpoint
from endturn.model.formats import OutputFormat, ReasoningFormat, ToolFormat
from endturn.model.formats.delegate import Delegate, DelegatedTools, other_words


def with_vllm_parsers(
    checkpoint: Checkpoint, tools: str | None, reasoning: str | None
) -> OutputFormat:
    format, template = checkpoint.format, checkpoint.template
    turn = samples.render_turn(template) if template else ""
    rendered = samples.render_calls(template) if template else None
    calls = rendered[0].rpartition(QUESTION)[2] if rendered else ""
    if reasoning:
        format = format.with_reasoning(_reasoning_for(reasoning, checkpoint, turn))
    if not format.shows_tools or _is_sure(format):
        tools = None
    reasoning = reasoning if format.delegates_reasoning else None
    if not (tools or reasoning):
        return format
    parser = VllmParser(checkpoint.tokenizer, tools=tools, reasoning=reasoning)
    if tools:
        format = replace(format, tools=DelegatedTools(f"vllm:{tools}", parser), tools_refusal="")
    leaks = bool(tools) and _leaks(parser, format.after_question, calls, turn)
    return replace(format, delegate=Delegate(parser, turn, bool(reasoning), leaks))


def _reasoning_for(name: str, checkpoint: Checkpoint, turn: str) -> ReasoningFormat:
    """Where two markers are all there is to it, we split the reply ourselves."""
    shown = checkpoint.format.reasoning
    if shown and shown.source == "template":
        return shown
    try:
        markers = VllmParser(checkpoint.tokenizer, reasoning=name).thought_markers()
    except SetupError:
        if shown:
            return shown
        raise
    if shown and markers and markers[1].strip() == shown.close:
        return shown
    if markers and (samples.THOUGHT not in turn or _answer_follows(markers[1], turn)):
        return ReasoningFormat(f"vllm:{name}", *markers, source="vLLM")
    return ReasoningFormat(f"vllm:{name}", open="", close="", source="vLLM")


def _answer_follows(marker: str, turn: str) -> bool:
    return bool(re.search(rf"{samples.THOUGHT}\s*{re.escape(marker.strip())}\s*{ANSWER}", turn))


def _is_sure(format: OutputFormat) -> bool:
    """Many templates render bare JSON, whatever their models write."""
    tools = format.tools
    if not isinstance(tools, ToolFormat):
        return tools is not None
    is_bare = tools.spelling.envelope and not tools.spelling.is_marked
    return not is_bare


def _leaks(parser: VllmParser, prompt: str, calls: str, turn: str) -> bool:
    """True unless the start of a sample call is seen to stay out of the streamed answer."""
    start = calls.removeprefix(prompt).partition(samples.ARGUMENTS[0])[0]
    try:
        content = parser.start(prompt, samples.TOOLS, {}).step(start, last=False).content
    except Exception:
        return True
    return not start or bool(other_words(content, turn))
