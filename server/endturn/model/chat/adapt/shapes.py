"""Whether a template renders a shape of conversation whole, as sentinels show it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from endturn.core.conversation import Content, ImagePart, Message, PastCall, Role, Tool
from endturn.model.chat.adapt.apply import adapt
from endturn.model.chat.adapt.rules import TemplateRules
from endturn.model.chat.adapt.turns import SYSTEM_ROLES
from endturn.model.chat.template import ChatTemplate

THOUGHT = "qzthought"
TOOL = Tool(
    "qztool",
    "A sample.",
    {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A sample."}},
        "required": ["key"],
    },
)

_SENTINEL = re.compile(r"qz\d+(?:text|name\d+|value\d+)z")
# A list or dict that was printed as Python prints it, or JSON that was encoded twice.
_GARBLED = re.compile(r"""(?:'(?:text|key)': '|\\"key\\": \\")qz(\d+)""")


class Turn(NamedTuple):
    """All that a template is likely to branch on in a message."""

    role: Role
    has_text: bool = True
    calls: tuple[bool, ...] = ()
    """For each call, whether it has arguments."""
    answers: int = 0
    """For a result, the place of its call in the latest turn of calls, or -1."""
    has_reasoning: bool = False
    has_image: bool = False


class Shape(NamedTuple):
    turns: tuple[Turn, ...]
    has_tools: bool = False
    add_generation_prompt: bool = True
    switches: tuple[tuple[str, bool], ...] = ()


def turns_of(messages: Sequence[Message]) -> Iterator[Turn]:
    places: dict[str, int] = {}
    called = answered = 0
    previous = ""
    for message in messages:
        role, content, answers = message.role, message.content, 0
        if role == "assistant" and previous != role:
            places, called, answered = {}, 0, 0
        calls = []
        for call in message.tool_calls:
            places[call.id] = called
            called += 1
            calls.append(call.arguments not in ("", "{}", {}))
        if role == "tool":
            answers = places.get(message.tool_call_id, -1) if message.tool_call_id else answered
            answered += 1
        previous = role
        has_image = not isinstance(content, str)
        yield Turn(role, bool(content), tuple(calls), answers, bool(message.reasoning), has_image)


def sample(turns: Sequence[Turn]) -> list[Message]:
    """A conversation of this shape, whose every text says where it stands."""
    messages: list[Message] = []
    ids: list[str] = []
    for i, turn in enumerate(turns):
        if turn.role == "assistant" and not (i and turns[i - 1].role == "assistant"):
            ids = []
        # Ids come short and long, as from clients.
        calls = tuple(
            PastCall(
                f"c_{i}_{j}" + "-long" * (i % 4 > 1) * 6,
                f"qz{i}name{j}z",
                {"key": f"qz{i}value{j}z"} if has_arguments else {},
            )
            for j, has_arguments in enumerate(turn.calls)
        )
        ids += [call.id for call in calls]
        text = f"qz{i}textz" if turn.has_text else ""
        content: Content = [text, ImagePart("", str(i))] if turn.has_image else text
        answered = ""
        if turn.role == "tool":
            answered = ids[turn.answers] if 0 <= turn.answers < len(ids) else "stray"
        thought = THOUGHT if turn.has_reasoning else ""
        messages.append(Message(turn.role, content, str(i), "", thought, calls, answered))
    return messages


def render(
    template: ChatTemplate, needs: TemplateRules, shape: Shape, variables: Mapping[str, Any]
) -> str | None:
    adapted = adapt(sample(shape.turns), [TOOL] if shape.has_tools else [], needs)
    return template.probe(
        adapted.messages,
        tools=adapted.tools,
        add_generation_prompt=shape.add_generation_prompt,
        variables={**variables, **dict(shape.switches)},
    )


def first_lost(text: str, turns: Sequence[Turn]) -> int | None:
    """The first turn that is missing, garbled or out of place. Thoughts may be pruned."""
    text = text.lower()
    places = {found[0]: found.start() for found in _SENTINEL.finditer(text)}
    garbled = {int(index) for index in _GARBLED.findall(text)}
    reached = -1
    for i, turn in enumerate(turns):
        wanted = [f"qz{i}textz"] if turn.has_text else []
        for j, has_arguments in enumerate(turn.calls):
            wanted += [f"qz{i}name{j}z", f"qz{i}value{j}z"][: 1 + has_arguments]
        if i in garbled or not all(sentinel in places for sentinel in wanted):
            return i
        if wanted and turn.role not in SYSTEM_ROLES:
            reached = places[wanted[0]]
        elif wanted and places[wanted[0]] < reached:  # Moved to the top, it spoils the prefix.
            return i
    return None
