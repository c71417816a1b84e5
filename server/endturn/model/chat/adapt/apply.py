"""From a conversation to the dicts that its template is given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from endturn.core.conversation import Message, Tool
from endturn.model.chat.adapt.ids import settle_ids
from endturn.model.chat.adapt.rules import AppliedRules, Rule, TemplateRules
from endturn.model.chat.adapt.schemas import write_tool
from endturn.model.chat.adapt.tool_messages import (
    CallWriter,
    arguments_of,
    as_json_lines,
    reshape_calls,
)
from endturn.model.chat.adapt.turns import fill_gaps, merge_runs, place_system, skip_empty


class Adapted(NamedTuple):
    messages: list[dict[str, Any]]
    paths: list[str]
    """For each message, where it began in the caller's body."""
    tools: list[dict[str, Any]]
    made: list[tuple[Rule, str]]


def adapt(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    needs: TemplateRules,
    write_calls: CallWriter = as_json_lines,
) -> Adapted:
    edits, names = AppliedRules(needs), {}
    if Rule.SKIP_EMPTY in needs.rules:
        messages = list(skip_empty(messages, edits))
    if len(messages) != 1 or messages[0].role != "user":
        messages = list(merge_runs(place_system(messages, edits), edits))
        if any(m.tool_calls or m.role == "tool" for m in messages):
            messages = list(settle_ids(messages, edits))
            names = {call.id: call.name for m in messages for call in m.tool_calls}
            messages = list(reshape_calls(messages, edits, write_calls))
            messages = list(merge_runs(messages, edits, roles=("user",)))  # Results may be so now.
        messages = list(fill_gaps(messages, edits))
    written = [_write(message, names, needs, edits) for message in messages]
    paths = [message.path for message in messages]
    return Adapted(written, paths, [write_tool(tool, edits) for tool in tools], edits.made)


def _write(
    message: Message, tool_names: Mapping[str, str], needs: TemplateRules, edits: AppliedRules
) -> dict[str, Any]:
    content, path = message.content, message.path
    written: dict[str, Any] = {"role": message.role, "content": content}
    as_part = message.reasoning and edits.use(Rule.THOUGHT_AS_PART, path)
    if as_part or not isinstance(content, str):  # Images reach the engine by another way.
        parts = [{"type": "thinking", "thinking": message.reasoning}] if as_part else []
        written["content"] = parts + [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in message.parts
        ]
    if name := message.name or (message.role == "tool" and tool_names.get(message.tool_call_id)):
        written["name"] = name
    if message.tool_call_id:
        written["tool_call_id"] = message.tool_call_id
    if message.reasoning and not as_part:
        written |= dict.fromkeys(needs.reasoning_fields, message.reasoning)
    elif message.role == "assistant" and edits.use(Rule.EMPTY_THOUGHT, path):
        written |= dict.fromkeys(needs.reasoning_fields, "")
    if calls := message.tool_calls:
        as_text = edits.use(Rule.ARGUMENTS_AS_TEXT, path)
        written["tool_calls"] = [
            call.as_dict(
                call.arguments_text or "{}" if as_text else arguments_of(call, path, edits)
            )
            for call in calls
        ]
        if not written["content"] and edits.use(Rule.NULL_CONTENT, path):
            written["content"] = None
        elif not written["content"] and edits.use(Rule.BLANK_CONTENT, path):
            written["content"] = " "
    return written
