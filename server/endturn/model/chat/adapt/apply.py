"""Apply a template's rules to a conversation, and produce the dicts that the template reads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from endturn.core.conversation import Message, Part, Tool
from endturn.model.chat.adapt.rules import AppliedRules, ChatRule, TemplateRules
from endturn.model.chat.adapt.tools import (
    CallWriter,
    arguments_of,
    as_json_lines,
    normalize_ids,
    reshape_calls,
    write_tool,
)
from endturn.model.chat.adapt.turns import (
    ensure_system,
    fill_gaps,
    merge_runs,
    place_system,
    skip_empty,
)

TemplateMessage = dict[str, Any]
"""A message in the form that a chat template reads."""


class Adapted(NamedTuple):
    messages: list[TemplateMessage]
    paths: list[str]
    """For each message, the path in the request body that it came from."""
    tools: list[dict[str, Any]]
    used: list[tuple[ChatRule, str]]


def adapt(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    needs: TemplateRules,
    write_calls: CallWriter = as_json_lines,
) -> Adapted:
    """Return the messages and tools in the shape that the template takes, with the rules used."""
    applied, names = AppliedRules(needs), {}
    if ChatRule.SKIP_EMPTY in needs.rules:
        messages = list(skip_empty(messages, applied))
    if len(messages) != 1 or messages[0].role != "user":
        messages = list(merge_runs(place_system(messages, applied), applied))
        if any(m.tool_calls or m.role == "tool" for m in messages):
            messages = list(normalize_ids(messages, applied))
            names = {call.id: call.name for m in messages for call in m.tool_calls}
            messages = list(reshape_calls(messages, applied, write_calls))
            # Tool results may have become user messages.
            messages = list(merge_runs(messages, applied, roles=("user",)))
        messages = list(fill_gaps(messages, applied))
    if tools:
        messages = ensure_system(messages, applied)
    written = [_write(message, names, needs, applied) for message in messages]
    paths = [message.path for message in messages]
    return Adapted(written, paths, [write_tool(tool, applied) for tool in tools], applied.used)


def _write_part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    # The engine gets the media separately, so a template never sees a URL.
    return {"type": part.modality, "size": part.size} if part.size else {"type": part.modality}


def _write(
    message: Message, tool_names: Mapping[str, str], needs: TemplateRules, applied: AppliedRules
) -> dict[str, Any]:
    content, path = message.content, message.path
    written: dict[str, Any] = {"role": message.role, "content": content}
    as_part = message.reasoning and applied.use(ChatRule.THOUGHT_AS_PART, path)
    if as_part or not isinstance(content, str):
        parts = [{"type": "thinking", "thinking": message.reasoning}] if as_part else []
        written["content"] = [*parts, *map(_write_part, message.parts)]
    if name := message.name or (message.role == "tool" and tool_names.get(message.tool_call_id)):
        written["name"] = name
    if message.tool_call_id:
        written["tool_call_id"] = message.tool_call_id
    if message.reasoning and not as_part:
        written |= dict.fromkeys(needs.reasoning_fields, message.reasoning)
    elif message.role == "assistant" and applied.use(ChatRule.EMPTY_THOUGHT, path):
        written |= dict.fromkeys(needs.reasoning_fields, "")
    if calls := message.tool_calls:
        as_text = applied.use(ChatRule.ARGUMENTS_AS_TEXT, path)
        written["tool_calls"] = [
            call.as_dict(
                call.arguments_text or "{}" if as_text else arguments_of(call, path, applied)
            )
            for call in calls
        ]
        if not written["content"] and applied.use(ChatRule.NULL_CONTENT, path):
            written["content"] = None
        elif not written["content"] and applied.use(ChatRule.BLANK_CONTENT, path):
            written["content"] = " "
    return written
