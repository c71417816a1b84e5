"""Sample conversations that make a template show how it writes tool calls and reasoning."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from endturn.model.template import ANSWER, QUESTION, ChatTemplate, Message, assistant, user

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


def render_calls(template: ChatTemplate) -> tuple[str, str | None] | None:
    """A turn of tool calls: as the last message, and followed by their results."""
    for turn in _call_turns():
        chat = [user(QUESTION), turn]
        text = template.probe(chat, tools=TOOLS)
        if text and ARGUMENTS[0] in text:
            results = [
                {"role": "tool", "content": RESULT, "tool_call_id": call["id"], "name": name}
                for call, name in zip(turn["tool_calls"], TOOL_NAMES, strict=False)
            ]
            return text, template.probe([*chat, *results], tools=TOOLS)
    return None


def _call_turns() -> Iterator[Message]:
    """Templates raise on shapes they dislike, so offer each shape in turn."""
    for count, encode, content in itertools.product((2, 1), (dict, json.dumps), ("", None)):
        calls = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": name, "arguments": encode({"key": value})},
            }
            for call_id, name, value in zip(_CALL_IDS, TOOL_NAMES, ARGUMENTS, strict=True)
        ]
        yield assistant(content, tool_calls=calls[:count])
