"""Find the adaptation rules that a template needs, by rendering samples with each in turn.

A sample chat is written as a string of `_TURNS` keys, such as "user call result".
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from endturn.core.conversation import MODALITIES, Message, Modality, Tool
from endturn.model.chat.adapt.apply import adapt
from endturn.model.chat.adapt.rules import CALL_SHAPES, ChatRule, TemplateRules
from endturn.model.chat.samples import (
    QUESTION,
    REASONING,
    THINKING_ON,
    TOOL,
    ChatShape,
    TurnShape,
    first_lost,
    render_shape,
)
from endturn.model.chat.template import ChatTemplate

_TURNS = {
    "system": TurnShape("system"),
    "developer": TurnShape("developer"),
    "user": TurnShape("user"),
    **{f"user+{modality}": TurnShape("user", modality=modality) for modality in MODALITIES},
    "answer": TurnShape("assistant"),
    "reasoning+answer": TurnShape("assistant", has_reasoning=True),
    "silence": TurnShape("assistant", has_text=False),
    "call": TurnShape("assistant", has_text=False, calls=(True,)),
    "calls": TurnShape("assistant", has_text=False, calls=(True, True)),
    "text+call": TurnShape("assistant", calls=(True,)),
    "reasoning+call": TurnShape("assistant", has_text=False, calls=(True,), has_reasoning=True),
    "reasoning+text+call": TurnShape("assistant", calls=(True,), has_reasoning=True),
    "result": TurnShape("tool"),
    "result2": TurnShape("tool", answers=1),
    **{f"result+{modality}": TurnShape("tool", modality=modality) for modality in MODALITIES},
    "stray": TurnShape("tool", answers=-1),
}
_DESCRIBED_OBJECT = {"type": "object", "description": "A sample."}
_UNUSUAL_SCHEMAS: dict[ChatRule, list[dict[str, Any]]] = {
    ChatRule.FILL_SCHEMAS: [
        {"type": "object"},
        *({"type": "object", "properties": {"a": {"type": t}}} for t in ("array", "object")),
    ],
    ChatRule.OPEN_OBJECTS: [{"type": "object", "properties": {"a": _DESCRIBED_OBJECT}}],
    ChatRule.DEFAULTS_AS_TEXT: [
        {"type": "object", "properties": {"a": {"type": "integer", "enum": [1], "default": 1}}}
    ],
    ChatRule.TYPES_AS_ANY_OF: [
        {"type": "object", "properties": {"a": {"type": ["string", "null"]}}}
    ],
}
_REASONING_FIELD = re.compile(r"""[.'"](\w*(?:reason|think|thought|plan)\w*)""")


def find_rules(template: ChatTemplate, variables: Mapping[str, Any]) -> TemplateRules:
    """Return the rules that a template needs, given the operator's default `variables`."""
    probe = Probe(template, variables, TemplateRules())  # Each step adds to these rules.
    probe.choose(["user answer user"], ChatRule.EMPTY_THOUGHT)
    probe.choose(["user user"], ChatRule.MERGE_USERS)
    probe.choose(["user answer answer user"], ChatRule.MERGE_ASSISTANTS)
    probe.choose(["user answer user silence user"], ChatRule.SKIP_EMPTY)
    _probe_calls(probe)
    _probe_system(probe)
    _probe_place_of_tools(probe)
    probe.choose(["answer user", "system answer user"], ChatRule.USER_FIRST)
    probe.choose(["system"], ChatRule.USER_NEEDED)
    _probe_reasoning(probe)
    _probe_system_in_loop(probe)
    _probe_schemas(probe)
    return probe.needs


def shows_media(
    template: ChatTemplate,
    needs: TemplateRules,
    variables: Mapping[str, Any],
    modality: Modality,
    has_tools: bool,
) -> bool:
    """Whether the template renders a user's part of this modality. With tools, it may differ."""
    return _shows(Probe(template, variables, needs, has_tools), "user{}", modality)


@dataclass(slots=True)
class Probe:
    """Renders sample chats through a template, with the rules found so far."""

    template: ChatTemplate
    variables: Mapping[str, Any]
    needs: TemplateRules
    has_tools: bool = False

    def render(self, chat: str, needs: TemplateRules | None = None, *, is_open: bool = True) -> str:
        shape = ChatShape(_turns(chat), self.has_tools or "call" in chat, is_open)
        return render_shape(self.template, needs or self.needs, shape, self.variables) or ""

    def keeps(self, chat: str, needs: TemplateRules | None = None) -> bool:
        return first_lost(self.render(chat, needs), _turns(chat)) is None

    def keeps_start(self, chat: str, longer: str, needs: TemplateRules | None = None) -> bool:
        """Whether a chat's prompt, up to its last message's text, starts that of a longer one."""
        start = self.render(chat, needs).rpartition(f"qz{len(chat.split()) - 1}textz")[0]
        return self.render(longer, needs).startswith(start)

    def takes(self, tool: Tool, needs: TemplateRules) -> bool:
        adapted = adapt([Message("user", QUESTION)], [tool], needs)
        text = self.template.probe(adapted.messages, tools=adapted.tools, variables=self.variables)
        return text is not None

    def add(self, *rules: ChatRule) -> None:
        self.needs = self.needs.plus(*rules)

    def choose(self, chats: Sequence[str], *options: ChatRule | Iterable[ChatRule]) -> bool:
        """Add the first option, if any, that keeps the most chats intact. True if all are kept."""
        best, most = self.needs, -1
        for option in ((), *options):
            needs = self.needs.plus(*([option] if isinstance(option, ChatRule) else option))
            if (kept := sum(self.keeps(chat, needs) for chat in chats)) > most:
                best, most = needs, kept
            if most == len(chats):
                break
        self.needs = best
        return most == len(chats)


def _turns(chat: str) -> tuple[TurnShape, ...]:
    return tuple(_TURNS[word] for word in chat.split())


def _probe_calls(probe: Probe) -> None:
    steps = ["user call result call result"]
    if not probe.choose(steps, *CALL_SHAPES):
        probe.add(ChatRule.CALLS_AS_TEXT)
        # A template may print any role, even one that its model was never trained on.
        probe.add(*([] if probe.template.names_role("tool") else [ChatRule.RESULTS_AS_USER]))
        probe.choose(steps, ChatRule.RESULTS_AS_USER)
    elif _names_tool_by_id(probe):
        probe.add(ChatRule.NAMED_IDS)
    probe.choose(["user call result user"], ChatRule.ANSWER_RESULTS)
    probe.choose(["user calls result result2"], ChatRule.SPLIT_CALLS)
    # If a result does not show which call it answers, only their order pairs them.
    if probe.render("user calls result result2") == probe.render("user calls result2 result"):
        probe.add(ChatRule.ORDER_CALLS)
    loop = "user text+call result text+call result"
    options = (ChatRule.OLD_TEXT_APART, ChatRule.TEXT_APART, ChatRule.TEXT_IN_RESULT)
    probe.choose([loop, f"{loop} answer user"], *options)
    probe.choose(["user call user", "user text+call user"], ChatRule.FILL_RESULTS)
    probe.choose(["user reasoning+text+call result"], ChatRule.THOUGHT_IN_TEXT)
    strays = ["user stray", "user answer stray", "user call user result"]
    probe.choose(strays, ChatRule.STRAY_RESULTS_AS_USER)
    shown = next((each for each in MODALITIES if _shows(probe, "user{}", each)), None)
    if shown and not _shows(probe, "user call result{}", shown):
        probe.add(ChatRule.IMAGES_AFTER_RESULTS)


def _names_tool_by_id(probe: Probe) -> bool:
    """Whether the template writes a call's id in place of its name, or invents such an id."""
    named = probe.needs.plus(ChatRule.NAMED_IDS)
    if not probe.keeps("user call"):
        return probe.keeps("user call", named)
    text = probe.render("user call result")
    is_made_up = re.search(r"functions\.qz\w+:0", text) is not None
    return is_made_up and text != probe.render("user call result", named)


def _shows(probe: Probe, chat: str, modality: Modality) -> bool:
    with_media = chat.format(f"+{modality}")
    text = probe.render(with_media)
    is_printed = f'"type": "{modality}"' in text
    return probe.keeps(with_media) and not is_printed and text != probe.render(chat.format(""))


def _probe_system(probe: Probe) -> None:
    opening = ["system user", "system user answer user", "system user call result"]
    probe.choose(opening, ChatRule.SYSTEM_AS_USER)
    probe.choose(["system system user"], ChatRule.JOIN_SYSTEM)
    late = ["user answer {} user", "system user answer {} user", "user call result {}", "user {}"]

    def takes_late(role: str) -> bool:
        # Some templates add the generation prompt only after a user message.
        cue = probe.render("user").rpartition("textz")[2].strip()[-6:]
        is_cued = probe.render(f"user answer {role}").strip().endswith(cue)
        return is_cued and all(probe.keeps(chat.format(role)) for chat in late)

    if not takes_late("system"):
        probe.add(ChatRule.LATE_SYSTEM_AS_USER)
    first = ["developer user", "system developer user", "developer developer user"]
    is_known = probe.template.names_role("developer") and all(map(probe.keeps, first))
    if not (is_known and takes_late("developer")):
        probe.add(ChatRule.DEVELOPER_AS_SYSTEM)


def _probe_place_of_tools(probe: Probe) -> None:
    """Give a template that shows the tools beside each system message exactly one of those."""
    with_tools = replace(probe, has_tools=True)
    alone, once = (with_tools.render(chat).count(TOOL.name) for chat in ("user", "system user"))
    if alone or not once:
        return
    probe.add(ChatRule.SYSTEM_NEEDED)
    for rule, chat in (
        (ChatRule.JOIN_SYSTEM, "system system user"),
        (ChatRule.LATE_SYSTEM_AS_USER, "system user answer system user"),
    ):
        if with_tools.render(chat).count(TOOL.name) > once:
            probe.add(rule)


def _probe_system_in_loop(probe: Probe) -> None:
    """Keep a system message in a tool loop from changing how the steps before it are rendered."""
    loop = "system user reasoning+call result"
    longer, quoting = f"{loop} system", probe.needs.plus(ChatRule.LATE_SYSTEM_IN_RESULT)
    for each in (probe, replace(probe, variables={**probe.variables, **THINKING_ON})):
        is_cured = each.keeps_start(loop, longer, quoting) and each.keeps(longer, quoting)
        if is_cured and not each.keeps_start(loop, longer):
            probe.needs = quoting


def _probe_reasoning(probe: Probe) -> None:
    """Find the field in which the template reads past reasoning, for calls and for answers."""
    mentioned = _REASONING_FIELD.findall(probe.template.source + probe.template.tool_source)
    others = sorted(set(mentioned) - set(probe.needs.reasoning_fields))
    for chat, is_open in (("user reasoning+call result", True), ("user reasoning+answer", False)):
        shows = partial(_shows_reasoning, probe, chat, is_open=is_open)
        fields = probe.needs.reasoning_fields
        options = [replace(probe.needs, reasoning_fields=(*fields, name)) for name in others]
        options.append(probe.needs.plus(ChatRule.THOUGHT_AS_PART))
        probe.needs = next(filter(shows, [probe.needs, *options]), probe.needs)


def _shows_reasoning(probe: Probe, chat: str, needs: TemplateRules, *, is_open: bool) -> bool:
    text = probe.render(chat, needs, is_open=is_open)
    is_printed = re.search(rf"""thinking['"]: ['"]{REASONING}""", text)
    # A template that just joins the parts would make the reasoning part of the answer.
    without = probe.render(chat.replace("reasoning+", ""), needs, is_open=is_open)
    is_bare = "".join(text.replace(REASONING, "").split()) == "".join(without.split())
    if is_printed or (is_bare and ChatRule.THOUGHT_AS_PART in needs.rules):
        return False
    return REASONING in text and first_lost(text, _turns(chat)) is None


def _probe_schemas(probe: Probe) -> None:
    def taken(schemas: list[dict[str, Any]], needs: TemplateRules) -> int:
        return sum(probe.takes(TOOL._replace(parameters=schema), needs) for schema in schemas)

    for rule, schemas in _UNUSUAL_SCHEMAS.items():
        if taken(schemas, probe.needs.plus(rule)) > taken(schemas, probe.needs):
            probe.add(rule)
