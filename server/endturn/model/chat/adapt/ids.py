"""Give each past call an id of its own, in the template's form, and its result the same."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from endturn.core.conversation import Message, PastCall
from endturn.model.chat.adapt.rules import AppliedRules, Rule

_SHORT = re.compile(r"[A-Za-z0-9]{9}")


def settle_ids(messages: Iterable[Message], edits: AppliedRules) -> Iterator[Message]:
    """An id depends only on what precedes it, so it is the same at every turn."""
    taken: set[str] = set()
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)
    """From an id as it was sent, to those of the calls that await a result."""
    turn: deque[str] = deque()
    previous = ""
    for message in messages:
        if message.tool_calls:
            if previous != "assistant":
                turn.clear()
            ids = [_new_id(call, taken, message.path, edits) for call in message.tool_calls]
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
                old = turn.popleft()  # Without an id, it answers the first call that waits.
            if queue := waiting[old]:
                new = queue.popleft()
            else:
                new = _short(old) if Rule.SHORT_IDS in edits.rules else old
            if new != message.tool_call_id:
                message = message._replace(tool_call_id=new)
        previous = message.role
        yield message


def _new_id(call: PastCall, taken: set[str], path: str, edits: AppliedRules) -> str:
    rule, new, index = Rule.FILL_IDS, call.id, len(taken)
    if Rule.NAMED_IDS in edits.rules:
        rule, (head, _, number) = Rule.NAMED_IDS, new.rpartition(":")
        new = new if head == f"functions.{call.name}" and number.isdecimal() else ""
    elif new and Rule.SHORT_IDS in edits.rules:
        rule, new = Rule.SHORT_IDS, _short(new)
    while not new or new in taken:
        new = f"functions.{call.name}:{index}" if rule is Rule.NAMED_IDS else _digest(str(index))
        index += len(taken) or 1  # Long strides, so that no choice of ids makes the search long.
    taken.add(new)
    if new != call.id:
        edits.made.append((rule, path))
    return new


def _short(given: str) -> str:
    return given[-9:] if _SHORT.fullmatch(given[-9:]) else _digest(given)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:9]
