"""The sample conversations with which templates are probed.

Their texts are sentinels: words that no template contains or rewrites, so they can be found in the
output. Fixed samples show how calls and reasoning are written. Generated ones show whether a shape
of conversation is rendered intact.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from endturn.core.conversation import Content, MediaPart, Message, Modality, Part, PastCall, Tool
from endturn.model.chat.adapt.apply import TemplateMessage, adapt
from endturn.model.chat.adapt.rules import CALL_SHAPES, ChatRule, TemplateRules
from endturn.model.chat.adapt.turns import SYSTEM_ROLES

if TYPE_CHECKING:
    from endturn.model.chat.template import ChatTemplate

PREFIX = "qz"
"""Every sentinel starts with this."""
REASONING = "qzThought"
QUESTION = "qzQuestion"
ANSWER = "qzAnswer"
RESULT = "qzResult"
FOLLOW_UP = "qzFollowUp"
TOOL_NAMES = ("qz_first", "qz_second")
KEYS = ("qzKeyA", "qzKeyB")
ARGUMENTS = ("qzValueOne", "qzValueTwo")
CALL_IDS = ("qzcall001", "qzcall002")  # Some templates insist on nine letters or digits.

HARD_ARGUMENTS: tuple[dict[str, Any], ...] = (
    {KEYS[0]: "qz one, é: (two)", "count": 3, "exact": True, "near": {"tags": ["a", "b"]}},
    {KEYS[0]: "qz", KEYS[1]: "8001"},
)
"""Values of every type, for a round trip. None needs escaping, which many templates get wrong."""

_TEXT = {"type": "string", "description": "A sample."}
_PARAMETERS = {"type": "object", "properties": dict.fromkeys(KEYS, _TEXT), "required": [KEYS[0]]}
TOOL = Tool(TOOL_NAMES[0], "A sample.", _PARAMETERS)
TOOLS = [TOOL._replace(name=name).as_dict() for name in TOOL_NAMES]
_TYPES = {"count": {"type": "integer"}, "exact": {"type": "boolean"}, "near": {"type": "object"}}
SCHEMAS = {name: {"properties": dict.fromkeys(KEYS, _TEXT) | _TYPES} for name in TOOL_NAMES}
"""The schemas for parsing `HARD_ARGUMENTS`. `TOOLS` has less, as some templates fail on objects."""

REASONING_FIELDS = dict.fromkeys(
    ("reasoning_content", "reasoning", "thinking", "thought"), REASONING
)
THINKING_ON = {"enable_thinking": True, "thinking": True}

_SENTINEL = re.compile(r"qz\d+(?:text|name\d+|value\d+)z")
# This matches a list or dict printed by Python's repr, or JSON that was encoded twice.
_GARBLED = re.compile(r"""(?:'(?:text|key)': '|\\"key\\": \\")qz(\d+)""")


def user(content: str) -> TemplateMessage:
    return {"role": "user", "content": content}


def assistant(content: str | None, **fields: Any) -> TemplateMessage:
    return {"role": "assistant", "content": content, **fields}


def render(template: "ChatTemplate", chat: Sequence[TemplateMessage], **options: Any) -> str | None:
    """Render a sample. If the template refuses it, retry with empty reasoning in each answer."""
    if (text := template.probe(chat, **options)) is not None:
        return text
    empty = {"reasoning_content": ""}
    return template.probe([empty | m if m["role"] == "assistant" else m for m in chat], **options)


def render_tools_prompt(template: "ChatTemplate") -> str:
    """Render a question with tools. Some templates show them only beside a system message."""
    chats = [user(QUESTION)], [{"role": "system", "content": ""}, user(QUESTION)]
    texts = [template.probe(chat, tools=TOOLS, add_generation_prompt=True) or "" for chat in chats]
    return next((text for text in texts if TOOL_NAMES[0] in text), texts[0])


def reasoning_turns() -> list[TemplateMessage]:
    """Return an answer with reasoning, in each of the forms that templates read."""
    parts = [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": ANSWER}]
    blocks = [{"type": "thoughts", "text": REASONING}, {"type": "response", "text": ANSWER}]
    return [
        assistant(ANSWER, **REASONING_FIELDS),
        assistant(ANSWER, reasoning=REASONING),
        {"role": "assistant", "content": parts},
        {"role": "assistant", "content": {"blocks": blocks}},
    ]


def render_reasoning(template: "ChatTemplate") -> str | None:
    text = render(template, [user(QUESTION), reasoning_turns()[0]])
    return text if text and REASONING in text else None


def render_turn(template: "ChatTemplate") -> str:
    """Render what follows a question: an answer, with reasoning if the template shows it."""
    text = render_reasoning(template) or render(template, [user(QUESTION), assistant(ANSWER)])
    return (text or "").rpartition(QUESTION)[2]


class SampleCalls(NamedTuple):
    """One or two sample calls, written in one of the `CALL_SHAPES`."""

    size: int
    needs: TemplateRules

    def turn(self, arguments: Sequence[dict[str, Any]] = ()) -> TemplateMessage:
        return self._written(arguments, RESULT)[0]

    def results(self, text: str = RESULT) -> list[TemplateMessage]:
        return self._written((), text)[1:]

    def _written(self, arguments: Sequence[dict[str, Any]], result: str) -> list[TemplateMessage]:
        arguments = arguments or [{KEYS[0]: value} for value in ARGUMENTS]
        calls = tuple(map(PastCall, CALL_IDS[: self.size], TOOL_NAMES, arguments))
        turn = Message("assistant", tool_calls=calls)
        results = (Message("tool", result, tool_call_id=call.id) for call in calls)
        return adapt([turn, *results], [], self.needs).messages


def call_shapes(counts: Sequence[int] = (2, 1)) -> Iterator[SampleCalls]:
    """Yield sample calls in each shape, since a template may raise on all shapes but one."""
    # The sample ids are short already, `render` adds empty reasoning, and results keep their role.
    unneeded = {ChatRule.SHORT_IDS, ChatRule.EMPTY_THOUGHT, ChatRule.RESULTS_AS_USER}
    shapes = [TemplateRules(rules) for rules in CALL_SHAPES if rules.isdisjoint(unneeded)]
    return itertools.starmap(SampleCalls, itertools.product(counts, shapes))


def render_calls(template: "ChatTemplate") -> tuple[str, str | None] | None:
    """Render a turn of tool calls twice: as the last message, and followed by its results."""
    for calls in call_shapes():
        chat = [user(QUESTION), calls.turn()]
        text = render(template, chat, tools=TOOLS)
        if text and ARGUMENTS[0] in text:
            return text, render(template, chat + calls.results(), tools=TOOLS)
    return None


class TurnShape(NamedTuple):
    """The features of a message that a template is likely to branch on."""

    role: str
    has_text: bool = True
    calls: tuple[bool, ...] = ()
    """For each call, whether it has arguments."""
    answers: int = 0
    """For a tool result, the index of its call in the latest turn of calls, or -1."""
    has_reasoning: bool = False
    modality: Modality | None = None
    """That of the message's first media part."""


class ChatShape(NamedTuple):
    turns: tuple[TurnShape, ...]
    has_tools: bool = False
    add_generation_prompt: bool = True
    switches: tuple[tuple[str, bool], ...] = ()


def turns_of(messages: Sequence[Message]) -> Iterator[TurnShape]:
    """Yield the shape of each message of a real conversation."""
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
        modality = None if isinstance(content, str) else _first_modality(content)
        yield TurnShape(
            role, bool(content), tuple(calls), answers, bool(message.reasoning), modality
        )


def _first_modality(parts: Sequence[Part]) -> Modality | None:
    return next((part.modality for part in parts if not isinstance(part, str)), None)


def render_shape(
    template: "ChatTemplate", needs: TemplateRules, shape: ChatShape, variables: Mapping[str, Any]
) -> str | None:
    """Adapt and render a sample of this shape. Return None if the template refuses it."""
    adapted = adapt(_conversation(shape.turns), [TOOL] if shape.has_tools else [], needs)
    return template.probe(
        adapted.messages,
        tools=adapted.tools,
        add_generation_prompt=shape.add_generation_prompt,
        variables={**variables, **dict(shape.switches)},
    )


def first_lost(text: str, turns: Sequence[TurnShape]) -> int | None:
    """Return the index of the first missing, garbled or moved turn. Reasoning may be missing."""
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
        # A late system message that is moved to the top would defeat the prefix cache.
        elif wanted and places[wanted[0]] < reached:
            return i
    return None


def _conversation(turns: Sequence[TurnShape]) -> list[Message]:
    """Build a conversation of this shape, in which each text holds the index of its turn."""
    messages: list[Message] = []
    ids: list[str] = []
    for i, turn in enumerate(turns):
        if turn.role == "assistant" and not (i and turns[i - 1].role == "assistant"):
            ids = []
        # Clients send both short and long ids, so the sample has both.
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
        content: Content = [text, MediaPart("", str(i), turn.modality)] if turn.modality else text
        answered = ""
        if turn.role == "tool":
            answered = ids[turn.answers] if 0 <= turn.answers < len(ids) else "stray"
        reasoning = REASONING if turn.has_reasoning else ""
        messages.append(Message(turn.role, content, str(i), "", reasoning, calls, answered))
    return messages
