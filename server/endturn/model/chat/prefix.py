"""Find what keeps a template's next prompt from starting with its last prompt and reply.

The engine computes again everything after the first token that differs.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from endturn.model.chat.adapt.probe import Probe
from endturn.model.chat.adapt.rules import ChatRule, TemplateRules
from endturn.model.chat.reasoning_controls import ReasoningControls
from endturn.model.chat.samples import REASONING, THINKING_ON
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.markers import ID
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.tool_format import ToolFormat

_SWITCH_WORD = re.compile(r"clear|drop|keep|preserve|retain|strip|truncate|history")
_ANSWERED = "user reasoning+answer user"
_STEP = "system user reasoning+call result"


class OldReasoning:
    """Whether a template shows the reasoning of earlier turns, and the variable that makes it.

    A variable counts if its name suggests so, and only one of its values shows that reasoning.
    """

    def __init__(
        self, template: ChatTemplate, needs: TemplateRules, defaults: Mapping[str, Any]
    ) -> None:
        names = sorted(filter(_SWITCH_WORD.search, template.variables))
        self._variables = {
            has_tools: _keeping(
                Probe(template, {**defaults, **THINKING_ON}, needs, has_tools), names
            )
            for has_tools in (False, True)
        }

    def kept_by(self, *, has_tools: bool) -> dict[str, Any] | None:
        """Return the variables that keep it, which may be none at all, or None if nothing does."""
        return self._variables[has_tools]


def _keeping(probe: Probe, names: list[str]) -> dict[str, Any] | None:
    def shown(variables: Mapping[str, Any]) -> int:
        each = replace(probe, variables={**probe.variables, **variables})
        chats = [_ANSWERED, *[f"{_STEP} answer user"] * probe.has_tools]
        return sum(REASONING in each.render(chat) for chat in chats)

    for name in names:
        if (on := shown({name: True})) != (off := shown({name: False})):
            return {name: on > off}
    return {} if shown({}) == 1 + probe.has_tools else None


def takes_user_in_loop(
    template: ChatTemplate, needs: TemplateRules, defaults: Mapping[str, Any]
) -> bool:
    """Whether a user message can follow a tool result, and leave the steps before it unchanged."""
    probes = (Probe(template, each, needs) for each in (defaults, {**defaults, **THINKING_ON}))
    is_direct = ChatRule.ANSWER_RESULTS not in needs.rules
    return is_direct and all(probe.keeps_start(_STEP, f"{_STEP} user") for probe in probes)


def prefix_losses(
    template: ChatTemplate, needs: TemplateRules, format: OutputFormat
) -> dict[str, str]:
    """Return each cause for which this model computes tokens again, with what is lost."""
    has_tools = format.tools is not None
    thinking = ReasoningControls(template, {}).for_switch(True) or {}
    probe, losses = Probe(template, thinking, needs, has_tools), {}
    if template.reads_clock:
        losses["date"] = "the prompt may hold the date, so all of it can be lost at midnight"
    task = "system user call result" if has_tools else "system user answer user"
    if not probe.keeps_start(task, f"{task} answer user"):
        losses["user_message"] = "a user's next message changes how earlier messages are written"
    if has_tools and not probe.keeps_start(_STEP, f"{_STEP} reasoning+call result"):
        losses["tool_step"] = "each step of a tool loop changes how earlier steps are written"
    if has_tools and not probe.keeps_start(_STEP, f"{_STEP} system"):
        losses["late_system"] = "a system message in a tool loop changes what comes before it"
    if format.reasoning:
        losses |= _reasoning_losses(probe)
    # The reply's reasoning is there, as a template may open it in the prompt.
    turn = "reasoning+call result" if has_tools else "answer user"
    is_opening_kept = probe.render(f"system user {turn}").startswith(probe.render("system user"))
    if not (is_opening_kept or "reasoning" in losses):
        losses["reply_opening"] = "a past reply opens unlike a new one, so the last reply is lost"
    if isinstance(format.tools, ToolFormat) and ID in format.tools.syntax.tail:
        losses["call_id"] = "a call's id follows its arguments, too late for a stream to keep it"
    if has_tools and format.delegate:
        losses["tool_choice"] = "with vLLM's parser, none and allowed_tools change the tool list"
    return losses


def _reasoning_losses(probe: Probe) -> dict[str, str]:
    keeping = OldReasoning(probe.template, probe.needs, probe.variables)
    variables = keeping.kept_by(has_tools=probe.has_tools)
    if probe.has_tools and REASONING not in probe.render(_STEP):
        return {"reasoning": "past reasoning is never shown, so each reply that has some is lost"}
    if variables == {} or (variables and REASONING in probe.render(_ANSWERED)):
        return {}
    cure = "".join(
        f", unless {name} is {str(on).lower()}" for name, on in (variables or {}).items()
    )
    return {"old_reasoning": f"a user's next message removes the last task's reasoning{cure}"}
