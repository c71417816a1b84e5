"""Sample conversations that make a template show how it writes tool calls and reasoning."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from endturn.model.chat.template import ANSWER, QUESTION, ChatTemplate, Message, assistant, user

THOUGHT = "qzThought"
RESULT = "qzResult"
TOOL_NAMES = ("qz_first", "qz_second")
ARGUMENTS = ("qzValueOne", "qzValueTwo")
_CALL_IDS = ("qzcall001", "qzcall002")  # Some templates insist on nine letters or digits.

TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A sample.",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A sample."}},
                "required": ["key"],
            },
        },
    }
    for name in TOOL_NAMES
]


def render_reasoning(template: ChatTemplate) -> str | None:
    """An answer with its reasoning, given under each name that templates read it by."""
    turn = assistant(ANSWER, reasoning_content=THOUGHT, reasoning=THOUGHT, thinking=THOUGHT)
    text = template.probe([user(QUESTION), turn])
    return text if text and THOUGHT in text else None


def render_turn(template: ChatTemplate) -> str:
    """All that follows a question: an answer, with its reasoning if the template shows that."""
    text = render_reasoning(template) or template.probe([user(QUESTION), assistant(ANSWER)])
    return (text or "").rpartition(QUESTION)[2]


class Calls(NamedTuple):
    """A chat that ends in sample calls, in one of the shapes that templates want."""

    chat: list[Message]
    results: list[Message]
    as_text: bool
    null_content: bool


def call_shapes() -> Iterator[Calls]:
    """Templates raise on shapes they dislike, so offer each shape in turn."""
    for count, as_text, null_content in itertools.product((2, 1), (False, True), (False, True)):
        calls, results = [], []
        for call_id, name, value in zip(_CALL_IDS[:count], TOOL_NAMES, ARGUMENTS, strict=False):
            arguments = json.dumps({"key": value}) if as_text else {"key": value}
            function = {"name": name, "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append(
                {"role": "tool", "content": RESULT, "tool_call_id": call_id, "name": name}
            )
        turn = assistant(None if null_content else "", tool_calls=calls)
        yield Calls([user(QUESTION), turn], results, as_text, null_content)


def render_calls(template: ChatTemplate) -> tuple[str, str | None] | None:
    """A turn of tool calls: as the last message, and followed by their results."""
    for calls in call_shapes():
        text = template.probe(calls.chat, tools=TOOLS)
        if text and ARGUMENTS[0] in text:
            return text, template.probe(calls.chat + calls.results, tools=TOOLS)
    return None
