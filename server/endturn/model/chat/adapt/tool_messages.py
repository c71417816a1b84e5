"""The rules about past tool calls and their results."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from endturn.core.conversation import ImagePart, Message, PastCall, join_parts
from endturn.model.chat.adapt.rules import AppliedRules, Rule
from endturn.model.chat.adapt.turns import join

_NO_RESULT = "[This call has no result.]"

CallWriter = Callable[[Sequence[tuple[str, dict[str, Any]]]], str]
"""From the names and arguments of a turn's calls, to their text."""


def as_json_lines(calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
    objects = ({"name": name, "arguments": arguments} for name, arguments in calls)
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in objects)


def arguments_of(call: PastCall, path: str, edits: AppliedRules) -> dict[str, Any]:
    """A model may have written anything, and the client sends that back ever after."""
    if not isinstance(text := call.arguments, str):
        return text
    try:
        value = from_json(text.strip() or "{}")
    except ValueError:
        value = text
    if isinstance(value, dict) or value is None:
        return value or {}
    edits.made.append((Rule.WRAP_ARGUMENTS, path))
    return {"arguments": text}


def reshape_calls(
    messages: Sequence[Message], edits: AppliedRules, write_calls: CallWriter
) -> Iterator[Message]:
    answers = (i for i, m in enumerate(messages) if m.role == "assistant" and not m.tool_calls)
    last_answer = max(answers, default=-1)
    at = 0
    while at < len(messages):
        message, is_old = messages[at], at < last_answer
        at += 1
        if not message.tool_calls:
            yield from _results([message], edits, are_stray=True)
            continue
        waiting, results = {call.id for call in message.tool_calls}, []
        while at < len(messages) and messages[at].role == "tool":
            if messages[at].tool_call_id not in waiting:
                break
            waiting.remove(messages[at].tool_call_id)
            results.append(messages[at])
            at += 1
        if waiting and at < len(messages) and edits.use(Rule.FILL_RESULTS, message.path):
            unanswered = (call.id for call in message.tool_calls if call.id in waiting)
            results += [
                Message("tool", _NO_RESULT, message.path, tool_call_id=i) for i in unanswered
            ]
        yield from _step(message, results, edits, write_calls, is_old=is_old)


def _step(
    turn: Message,
    results: list[Message],
    edits: AppliedRules,
    write_calls: CallWriter,
    *,
    is_old: bool,
) -> Iterator[Message]:
    """An assistant's calls, and the results that follow them."""
    path = turn.path
    if len(turn.tool_calls) > 1:
        turn = _in_order_of(results, turn, edits)
    if edits.use(Rule.CALLS_AS_TEXT, path):
        text = write_calls([(c.name, arguments_of(c, path, edits)) for c in turn.tool_calls])
        turn = turn._replace(content=join(turn.content, text, separator="\n"), tool_calls=())
    elif turn.content:
        if results and edits.use(Rule.TEXT_IN_RESULT, path):
            quoted = join("[With this call, you wrote: ", turn.content, "]", separator="")
            results[0] = results[0]._replace(content=join(quoted, results[0].content))
            turn = turn._replace(content="")
        elif (
            edits.use(Rule.TEXT_APART, path)
            or (is_old and edits.use(Rule.OLD_TEXT_APART, path))
            or edits.use(Rule.TEXT_IN_RESULT, path)
        ):
            yield Message("assistant", turn.content, path, turn.name)
            turn = turn._replace(content="")
        elif turn.reasoning and edits.use(Rule.THOUGHT_IN_TEXT, path):
            turn = turn._replace(content=join(turn.reasoning, turn.content), reasoning="")

    images: list[ImagePart] = []
    for i, result in enumerate(results):
        if not isinstance(result.content, str) and edits.use(
            Rule.IMAGES_AFTER_RESULTS, result.path
        ):
            images += [part for part in result.content if isinstance(part, ImagePart)]
            texts = (p if isinstance(p, str) else "[The image follows.]" for p in result.content)
            results[i] = result._replace(content=join_parts(texts))
    if len(turn.tool_calls) > 1 and edits.use(Rule.SPLIT_CALLS, path):
        for i, call in enumerate(turn.tool_calls):
            yield (Message("assistant", "", path) if i else turn)._replace(tool_calls=(call,))
            yield from _results(results[i : i + 1], edits)
    else:
        yield turn
        yield from _results(results, edits)
    if images:
        yield Message("user", [*images], images[0].path)


def _in_order_of(results: list[Message], turn: Message, edits: AppliedRules) -> Message:
    """The calls move and the results stay, so images keep the order in which they were sent."""
    places = {result.tool_call_id: i for i, result in enumerate(results)}
    calls = tuple(sorted(turn.tool_calls, key=lambda call: places.get(call.id, len(places))))
    if calls == turn.tool_calls:
        return turn
    moves = edits.use(Rule.ORDER_CALLS, turn.path) or Rule.SPLIT_CALLS in edits.rules
    return turn._replace(tool_calls=calls) if moves else turn


def _results(
    messages: Iterable[Message], edits: AppliedRules, *, are_stray: bool = False
) -> Iterator[Message]:
    for m in messages:
        if m.role == "tool" and (
            edits.use(Rule.RESULTS_AS_USER, m.path)
            or (are_stray and edits.use(Rule.STRAY_RESULTS_AS_USER, m.path))
        ):
            yield Message("user", join("Tool result:", m.content, separator="\n"), m.path)
        else:
            yield m
