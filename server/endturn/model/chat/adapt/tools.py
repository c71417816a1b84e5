"""Apply the rules about past tool calls, their ids, their results and tool schemas."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from endturn.core.conversation import MediaPart, Message, PastCall, Tool, join_parts
from endturn.model.chat.adapt.rules import AppliedRules, ChatRule
from endturn.model.chat.adapt.turns import join

_NO_RESULT = "[This call has no result.]"

CallWriter = Callable[[Sequence[tuple[str, dict[str, Any]]]], str]
"""Writes a turn's calls, given as names and arguments, as text."""

_SHORT = re.compile(r"[A-Za-z0-9]{9}")

_ID_RULES = frozenset({ChatRule.SHORT_IDS, ChatRule.NAMED_IDS})
# Only these can change the usual step, which is one call and its result in text.
_STEP_RULES = frozenset(
    {
        ChatRule.CALLS_AS_TEXT,
        ChatRule.TEXT_IN_RESULT,
        ChatRule.TEXT_APART,
        ChatRule.OLD_TEXT_APART,
        ChatRule.THOUGHT_IN_TEXT,
        ChatRule.RESULTS_AS_USER,
    }
)
SCHEMA_RULES = frozenset(
    {
        ChatRule.FILL_SCHEMAS,
        ChatRule.OPEN_OBJECTS,
        ChatRule.DEFAULTS_AS_TEXT,
        ChatRule.TYPES_AS_ANY_OF,
    }
)
_USUAL_KEYS: dict[str, dict[str, Any]] = {
    "object": {"properties": {}, "required": []},
    "array": {"items": {}},
}


def as_json_lines(calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    objects = ({"name": name, "arguments": arguments} for name, arguments in calls)
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in objects)


def arguments_of(call: PastCall, path: str, applied: AppliedRules) -> dict[str, Any]:
    """Return a call's arguments as a dict. A model may have written text that is not JSON."""
    if not isinstance(text := call.arguments, str):
        return text
    try:
        value = from_json(text.strip() or "{}")
    except ValueError:
        value = text
    if isinstance(value, dict) or value is None:
        return value or {}
    applied.used.append((ChatRule.WRAP_ARGUMENTS, path))
    return {"arguments": text}


def reshape_calls(
    messages: Sequence[Message], applied: AppliedRules, write_calls: CallWriter
) -> Iterator[Message]:
    """Pair each turn of calls with its results, and apply the rules to each such step."""
    answers = (i for i, m in enumerate(messages) if m.role == "assistant" and not m.tool_calls)
    last_answer = max(answers, default=-1)
    keeps_usual_steps, at = applied.rules.isdisjoint(_STEP_RULES), 0
    while at < len(messages):
        message, is_old = messages[at], at < last_answer
        at += 1
        if not message.tool_calls:
            yield from _results([message], applied, are_stray=True)
            continue
        if keeps_usual_steps and at < len(messages) and _is_usual_step(message, messages[at]):
            yield message
            yield messages[at]
            at += 1
            continue
        waiting, results = {call.id for call in message.tool_calls}, []
        while at < len(messages) and messages[at].role == "tool":
            if messages[at].tool_call_id not in waiting:
                break
            waiting.remove(messages[at].tool_call_id)
            results.append(messages[at])
            at += 1
        if waiting and at < len(messages) and applied.use(ChatRule.FILL_RESULTS, message.path):
            unanswered = (call.id for call in message.tool_calls if call.id in waiting)
            filler = Message("tool", _NO_RESULT, message.path)
            results += [filler._replace(tool_call_id=call_id) for call_id in unanswered]
        yield from _step(message, results, applied, write_calls, is_old=is_old)


def normalize_ids(messages: Sequence[Message], applied: AppliedRules) -> Iterator[Message]:
    """Give each call a unique id in the template's form, and give its result the same id.

    An id depends only on earlier messages, so it stays the same as the conversation grows.
    """
    if applied.rules.isdisjoint(_ID_RULES) and _have_usable_ids(messages):
        yield from messages
        return
    taken: set[str] = set()
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)
    """Maps an id as sent to the new ids of the calls that still await a result."""
    turn: deque[str] = deque()
    previous = ""
    for message in messages:
        if message.tool_calls:
            if previous != "assistant":
                turn.clear()
            ids = [_new_id(call, taken, message.path, applied) for call in message.tool_calls]
            sent = [call.id for call in message.tool_calls]
            for old in sent:
                waiting.pop(old, None)
            for old, new in zip(sent, ids, strict=True):
                waiting[old].append(new)
            turn.extend(sent)
            if ids != sent:
                calls = zip(message.tool_calls, ids, strict=True)
                message = message._replace(tool_calls=tuple(c._replace(id=i) for c, i in calls))
        elif message.role == "tool":
            old = message.tool_call_id
            while not message.tool_call_id and turn and not waiting[old]:
                old = turn.popleft()  # A result without an id answers the first open call.
            if queue := waiting[old]:
                new = queue.popleft()
            else:
                new = _short(old) if ChatRule.SHORT_IDS in applied.rules else old
            if new != message.tool_call_id:
                message = message._replace(tool_call_id=new)
        previous = message.role
        yield message


def write_tool(tool: Tool, applied: AppliedRules) -> dict[str, Any]:
    """Return a tool as the template needs it. Grammars still use the schema as it was sent."""
    if not SCHEMA_RULES.isdisjoint(applied.rules):
        tool = tool._replace(parameters=_reshape(tool.schema, tool.path, applied))
    return tool.as_dict()


def _is_usual_step(turn: Message, result: Message) -> bool:
    return (
        len(turn.tool_calls) == 1
        and result.role == "tool"
        and result.tool_call_id == turn.tool_calls[0].id
        and isinstance(result.content, str)
    )


def _step(
    turn: Message,
    results: list[Message],
    applied: AppliedRules,
    write_calls: CallWriter,
    *,
    is_old: bool,
) -> Iterator[Message]:
    """Reshape one assistant turn of calls and the results that follow it."""
    path = turn.path
    if len(turn.tool_calls) > 1:
        turn = _in_order_of(results, turn, applied)
    if applied.use(ChatRule.CALLS_AS_TEXT, path):
        text = write_calls([(c.name, arguments_of(c, path, applied)) for c in turn.tool_calls])
        turn = turn._replace(content=join(turn.content, text, separator="\n"), tool_calls=())
    elif turn.content:
        if results and applied.use(ChatRule.TEXT_IN_RESULT, path):
            quoted = join("[With this call, you wrote: ", turn.content, "]", separator="")
            results[0] = results[0]._replace(content=join(quoted, results[0].content))
            turn = turn._replace(content="")
        elif (
            applied.use(ChatRule.TEXT_APART, path)
            or (is_old and applied.use(ChatRule.OLD_TEXT_APART, path))
            or applied.use(ChatRule.TEXT_IN_RESULT, path)
        ):
            yield Message("assistant", turn.content, path, turn.name)
            turn = turn._replace(content="")
        elif turn.reasoning and applied.use(ChatRule.THOUGHT_IN_TEXT, path):
            turn = turn._replace(content=join(turn.reasoning, turn.content), reasoning="")

    media: list[MediaPart] = []
    for i, result in enumerate(results):
        parts = result.content
        if not isinstance(parts, str) and applied.use(ChatRule.IMAGES_AFTER_RESULTS, result.path):
            media += [part for part in parts if isinstance(part, MediaPart)]
            texts = (p if isinstance(p, str) else f"[The {p.modality} follows.]" for p in parts)
            results[i] = result._replace(content=join_parts(texts))
    if len(turn.tool_calls) > 1 and applied.use(ChatRule.SPLIT_CALLS, path):
        for i, call in enumerate(turn.tool_calls):
            yield (Message("assistant", "", path) if i else turn)._replace(tool_calls=(call,))
            yield from _results(results[i : i + 1], applied)
    else:
        yield turn
        yield from _results(results, applied)
    if media:
        yield Message("user", [*media], media[0].path)


def _in_order_of(results: list[Message], turn: Message, applied: AppliedRules) -> Message:
    """Sort the calls to match their results. Moving the results would reorder their images."""
    places = {result.tool_call_id: i for i, result in enumerate(results)}
    calls = tuple(sorted(turn.tool_calls, key=lambda call: places.get(call.id, len(places))))
    if calls == turn.tool_calls:
        return turn
    moves = applied.use(ChatRule.ORDER_CALLS, turn.path) or ChatRule.SPLIT_CALLS in applied.rules
    return turn._replace(tool_calls=calls) if moves else turn


def _results(
    messages: Iterable[Message], applied: AppliedRules, *, are_stray: bool = False
) -> Iterator[Message]:
    for m in messages:
        if m.role == "tool" and (
            applied.use(ChatRule.RESULTS_AS_USER, m.path)
            or (are_stray and applied.use(ChatRule.STRAY_RESULTS_AS_USER, m.path))
        ):
            yield Message("user", join("Tool result:", m.content, separator="\n"), m.path)
        else:
            yield m


def _have_usable_ids(messages: Sequence[Message]) -> bool:
    """Whether each call has an id of its own, and each result has an id."""
    ids = [call.id for message in messages for call in message.tool_calls]
    answered = [message.tool_call_id for message in messages if message.role == "tool"]
    return all(ids) and all(answered) and len(set(ids)) == len(ids)


def _new_id(call: PastCall, taken: set[str], path: str, applied: AppliedRules) -> str:
    rule, new, index = ChatRule.FILL_IDS, call.id, len(taken)
    if ChatRule.NAMED_IDS in applied.rules:
        rule, (head, _, number) = ChatRule.NAMED_IDS, new.rpartition(":")
        new = new if head == f"functions.{call.name}" and number.isdecimal() else ""
    elif new and ChatRule.SHORT_IDS in applied.rules:
        rule, new = ChatRule.SHORT_IDS, _short(new)
    while not new or new in taken:
        new = (
            f"functions.{call.name}:{index}" if rule is ChatRule.NAMED_IDS else _digest(str(index))
        )
        index += len(taken) or 1  # Long strides keep the search short for any ids sent.
    taken.add(new)
    if new != call.id:
        applied.used.append((rule, path))
    return new


def _short(given: str) -> str:
    return given[-9:] if _SHORT.fullmatch(given[-9:]) else _digest(given)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:9]


def _reshape(given: Any, path: str, applied: AppliedRules, *, is_property: bool = False) -> Any:
    if not isinstance(given, Mapping):
        return given
    schema, kind = dict(given), given.get("type")
    if isinstance(properties := schema.get("properties"), Mapping):
        schema["properties"] = {
            name: _reshape(each, path, applied, is_property=True)
            for name, each in properties.items()
        }
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = _reshape(schema[key], path, applied)
    for key in ("anyOf", "oneOf"):
        if isinstance(options := schema.get(key), list):
            schema[key] = [_reshape(option, path, applied) for option in options]

    if (
        isinstance(kind, list)
        and "anyOf" not in schema
        and applied.use(ChatRule.TYPES_AS_ANY_OF, path)
    ):
        schema["anyOf"] = [{"type": each} for each in schema.pop("type")]
    is_choice = "enum" in schema or "oneOf" in schema
    has_bare_default = is_choice and not isinstance(schema.get("default", ""), str)
    if has_bare_default and applied.use(ChatRule.DEFAULTS_AS_TEXT, path):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    usual = _USUAL_KEYS.get(str(kind), {}) | ({"description": ""} if is_property else {})
    if usual.keys() - schema.keys() and applied.use(ChatRule.FILL_SCHEMAS, path):
        schema |= usual | schema
    is_silent = kind == "object" and "additionalProperties" not in schema
    if is_silent and applied.use(ChatRule.OPEN_OBJECTS, path):
        schema["additionalProperties"] = {}
    return schema
