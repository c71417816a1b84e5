"""Resolve --tool-call-parser and --reasoning-parser to a format of ours or a parser of vLLM's.

vLLM's parsers read as little of a reply as possible, since ours are faster and can be enforced.
"""

import logging
import re
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from endturn.core.errors import SetupError, did_you_mean
from endturn.launch.options import ModelOptions
from endturn.model.chat import samples
from endturn.model.chat.samples import ANSWER, QUESTION
from endturn.model.checkpoint import Checkpoint
from endturn.model.formats.delegate import Delegate, DelegatedTools, other_words
from endturn.model.formats.detect import REASONING_NAMES, TOOL_NAMES
from endturn.model.formats.output import OutputFormat, ReasoningFormat
from endturn.model.formats.tool_format import ToolFormat

if TYPE_CHECKING:
    from endturn.engines.vllm.text.parsers import VllmParser

log = logging.getLogger(__name__)

_TOOLS, _REASONING = "--tool-call-parser", "--reasoning-parser"
_OURS = {_TOOLS: TOOL_NAMES, _REASONING: REASONING_NAMES}


def check_parser_names(options: ModelOptions) -> None:
    """Refuse a name that neither we nor the installed vLLM know. No checkpoint is read."""
    foreign = _foreign_names(options)
    if not foreign or not find_spec("vllm"):
        return  # Without vLLM's registries, only the checkpoint can tell.
    from endturn.engines.vllm.text.parsers import reasoning_names, tool_names

    for flag, name in foreign.items():
        known = _OURS[flag] | (tool_names() if flag == _TOOLS else reasoning_names())
        if name not in known:
            raise SetupError(
                f"{flag}: '{name}' is not known.{did_you_mean(name, known)} "
                f"Leave it out, or use one of: {', '.join(sorted(known))}."
            )


def with_named_parsers(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    """Return the checkpoint with the parsers that the options name.

    A name that is not ours gets the format found in the checkpoint, or else vLLM's parser.
    """
    check_parser_names(options)
    format, foreign = checkpoint.format, _foreign_names(options)
    if foreign and find_spec("vllm"):
        format = _with_vllm_parsers(checkpoint, foreign.get(_TOOLS), foreign.get(_REASONING))
    else:
        for flag, name in foreign.items():
            if _found(flag, format) is None:
                raise SetupError(
                    f"{flag}: '{name}' is not one of endturn's, and the checkpoint shows no "
                    f"format that endturn reads.{did_you_mean(name, _OURS[flag])} "
                    "vLLM's own parsers need the vllm extra."
                )
    for flag, name in _names(options).items():
        _announce(flag, name, format)
    return replace(checkpoint, format=format)


def _names(options: ModelOptions) -> dict[str, str]:
    given = {_TOOLS: options.tool_call_parser, _REASONING: options.reasoning_parser}
    return {flag: name for flag, name in given.items() if name}


def _foreign_names(options: ModelOptions) -> dict[str, str]:
    return {flag: name for flag, name in _names(options).items() if name not in _OURS[flag]}


def _found(flag: str, format: OutputFormat) -> ToolFormat | DelegatedTools | ReasoningFormat | None:
    return format.tools if flag == _TOOLS else format.reasoning


def _announce(flag: str, name: str, format: OutputFormat) -> None:
    found = _found(flag, format)
    if found is None:
        reason = format.tools_refusal if flag == _TOOLS else "the checkpoint shows no reasoning."
        log.warning("%s %s has no effect: %s", flag, name, reason)
    elif found.source == "vLLM":
        log.info("%s %s: using vLLM's parser of that name.", flag, name)
    elif isinstance(found, DelegatedTools) or name not in (found.name, *found.aliases):
        log.info("%s %s: using the %s format, which the checkpoint shows.", flag, name, found.name)
    elif flag == _TOOLS and format.overridden:
        advice = "If calls come back as text, leave the flag out."
        log.warning("%s %s: the chat template shows %s. %s", flag, name, format.overridden, advice)


def _with_vllm_parsers(
    checkpoint: Checkpoint, tools: str | None, reasoning: str | None
) -> OutputFormat:
    format, template = checkpoint.format, checkpoint.template
    turn = samples.render_turn(template) if template else ""
    rendered = samples.render_calls(template) if template else None
    calls = rendered[0].rpartition(QUESTION)[2] if rendered else ""
    if reasoning:
        format = format.with_reasoning(_reasoning_for(reasoning, checkpoint, turn))
    if not format.shows_tools or _is_reliable(format):
        tools = None
    reasoning = reasoning if format.delegates_reasoning else None
    if not (tools or reasoning):
        return format
    from endturn.engines.vllm.text.parsers import VllmParser

    parser = VllmParser(checkpoint.tokenizer, tools=tools, reasoning=reasoning)
    if tools:
        format = replace(format, tools=DelegatedTools(f"vllm:{tools}", parser), tools_refusal="")
    leaks = bool(tools) and _leaks(parser, format.after_question, calls, turn)
    return replace(format, delegate=Delegate(parser, turn, bool(reasoning), leaks))


def _reasoning_for(name: str, checkpoint: Checkpoint, turn: str) -> ReasoningFormat:
    """Return the format for a reasoning parser of vLLM's. We read it if it is just two markers."""
    shown = checkpoint.format.reasoning
    if shown and shown.source == "template":
        return shown
    from endturn.engines.vllm.text.parsers import VllmParser

    try:
        markers = VllmParser(checkpoint.tokenizer, reasoning=name).reasoning_markers()
    except SetupError:
        if shown:
            return shown
        raise
    if shown and markers and markers[1].strip() == shown.close:
        return shown
    if markers and (samples.REASONING not in turn or _answer_follows(markers[1], turn)):
        return ReasoningFormat(f"vllm:{name}", *markers, source="vLLM")
    return ReasoningFormat(f"vllm:{name}", open="", close="", source="vLLM")


def _answer_follows(marker: str, turn: str) -> bool:
    return bool(re.search(rf"{samples.REASONING}\s*{re.escape(marker.strip())}\s*{ANSWER}", turn))


def _is_reliable(format: OutputFormat) -> bool:
    """Whether the detected tool format can be trusted over the flag.

    Bare JSON cannot, since many templates render it whatever their models write.
    """
    tools = format.tools
    if not isinstance(tools, ToolFormat):
        return tools is not None
    is_bare = tools.syntax.envelope and not tools.syntax.is_marked
    return not is_bare


def _leaks(parser: "VllmParser", prompt: str, calls: str, turn: str) -> bool:
    """Whether the parser may stream the start of a call as answer text, judged by a sample call."""
    start = calls.removeprefix(prompt).partition(samples.ARGUMENTS[0])[0]
    try:
        content = parser.start(prompt, samples.TOOLS, {}).step(start, last=False).content
    except Exception:
        return True
    return not start or bool(other_words(content, turn))
