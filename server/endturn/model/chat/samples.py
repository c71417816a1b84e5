"""Sample conversations that make a template show how it writes tool calls and reasoning."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from endturn.model.chat.template import ANSWER, QUESTION, ChatTemplate, Message, assistant, user

PREFIX = "qz"
"""Every sample text begins so."""
THOUGHT = "qzThought"
RESULT = "qzResult"
FOLLOW_UP = "qzFollowUp"
TOOL_NAMES = ("qz_first", "qz_second")
KEYS = ("qzKeyA", "qzKeyB")
ARGUMENTS = ("qzValueOne", "qzValueTwo")
CALL_IDS = ("qzcall001", "qzcall002")  # Some templates insist on nine letters or digits.
# Others show a call by its id alone, which then has to name the tool.
_NAMING_IDS = tuple(f"functions.{name}:{i}" for i, name in enumerate(TOOL_NAMES))

HARD_ARGUMENTS: tuple[dict[str, Any], ...] = (
    {KEYS[0]: "qz one, é: (two)", "count": 3, "exact": True, "near": {"tags": ["a", "b"]}},
    {KEYS[0]: "qz", KEYS[1]: "8001"},
)
"""For a round trip. They need no escapes, which many templates get wrong and models do not."""

_TEXT = {"type": "string", "description": "A sample."}
_PARAMETERS = {"type": "object", "properties": dict.fromkeys(KEYS, _TEXT), "required": [KEYS[0]]}
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {"name": name, "description": "A sample.", "parameters": _PARAMETERS},
    }
    for name in TOOL_NAMES
]
_TYPES = {"count": {"type": "integer"}, "exact": {"type": "boolean"}, "near": {"type": "object"}}
SCHEMAS = {name: {"properties": dict.fromkeys(KEYS, _TEXT) | _TYPES} for name in TOOL_NAMES}
"""To read the hard arguments by. Templates are shown less, since some fail on an object."""

REASONING_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking", "thought"), THOUGHT)
THINKING_ON = {"enable_thinking": True, "thinking": True}


def render(template: ChatTemplate, chat: Sequence[Message], **options: Any) -> str | None:
    """Some templates refuse an assistant's turn that has no thought, not even an empty one."""
    if (text := template.probe(chat, **options)) is not None:
        return text
    empty = {"reasoning_content": ""}
    return template.probe([empty | m if m["role"] == "assistant" else m for m in chat], **options)


def thinking_turns() -> list[Message]:
    """An answer with its reasoning, in each of the ways that templates read it."""
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    blocks = [{"type": "thoughts", "text": THOUGHT}, {"type": "response", "text": ANSWER}]
    return [
        assistant(ANSWER, **REASONING_FIELDS),
        assistant(ANSWER, reasoning=THOUGHT),
        {"role": "assistant", "content": parts},
        {"role": "assistant", "content": {"blocks": blocks}},
    ]


def render_reasoning(template: ChatTemplate) -> str | None:
    text = render(template, [user(QUESTION), thinking_turns()[0]])
    return text if text and THOUGHT in text else None


def render_turn(template: ChatTemplate) -> str:
    """All that follows a question: an answer, with its reasoning if the template shows that."""
    text = render_reasoning(template) or render(template, [user(QUESTION), assistant(ANSWER)])
    return (text or "").rpartition(QUESTION)[2]


class Calls(NamedTuple):
    """Sample calls, in one of the shapes that templates want."""

    ids: tuple[str, ...]
    as_text: bool
    content: str | None

    def turn(self, arguments: Sequence[Mapping[str, Any]] = ()) -> Message:
        arguments = arguments or [{KEYS[0]: value} for value in ARGUMENTS]
        calls = []
        for call_id, name, given in zip(self.ids, TOOL_NAMES, arguments, strict=False):
            written = json.dumps(given, ensure_ascii=False) if self.as_text else given
            function = {"name": name, "arguments": written}
            calls.append({"id": call_id, "type": "function", "function": function})
        return assistant(self.content, tool_calls=calls)

    def results(self) -> list[Message]:
        return [
            {"role": "tool", "content": RESULT, "tool_call_id": call_id, "name": name}
            for call_id, name in zip(self.ids, TOOL_NAMES, strict=False)
        ]


def call_shapes(counts: Sequence[int] = (2, 1)) -> Iterator[Calls]:
    """Templates raise on shapes they dislike, so offer each shape in turn."""
    forms = itertools.product(counts, (CALL_IDS, _NAMING_IDS), (False, True), ("", None, " "))
    return (Calls(ids[:count], as_text, content) for count, ids, as_text, content in forms)


def render_calls(template: ChatTemplate) -> tuple[str, str | None] | None:
    """A turn of tool calls: as the last message, and followed by their results."""
    for calls in call_shapes():
        chat = [user(QUESTION), calls.turn()]
        text = render(template, chat, tools=TOOLS)
        if text and ARGUMENTS[0] in text:
            return text, render(template, chat + calls.results(), tools=TOOLS)
    return None
