"""Apply the rules about roles, their order and media."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from endturn.core.conversation import Content, Message, Modality, Part
from endturn.model.chat.adapt.rules import AppliedRules, ChatRule

SYSTEM_ROLES = ("system", "developer")
_MERGES = {"user": ChatRule.MERGE_USERS, "assistant": ChatRule.MERGE_ASSISTANTS}


def skip_empty(messages: Sequence[Message], applied: AppliedRules) -> Iterator[Message]:
    """Drop empty messages, except the last one, which the reply responds to."""
    for message in messages[:-1]:
        holds_something = message.content or message.tool_calls or message.role == "tool"
        if holds_something or not applied.use(ChatRule.SKIP_EMPTY, message.path):
            yield message
    yield from messages[-1:]


def place_system(messages: Sequence[Message], applied: AppliedRules) -> list[Message]:
    """Convert or join system and developer messages, as the template needs."""
    if ChatRule.LATE_SYSTEM_IN_RESULT in applied.rules:
        messages = _with_system_in_results(messages, applied)
    placed = [
        m._replace(role="system")
        if m.role == "developer" and applied.use(ChatRule.DEVELOPER_AS_SYSTEM, m.path)
        else m
        for m in messages
    ]
    opening = list(itertools.takewhile(lambda m: m.role in SYSTEM_ROLES, placed))
    rest = [
        m._replace(role="user")
        if m.role in SYSTEM_ROLES and applied.use(ChatRule.LATE_SYSTEM_AS_USER, m.path)
        else m
        for m in placed[len(opening) :]
    ]
    if opening and applied.use(ChatRule.SYSTEM_AS_USER, opening[0].path):
        joins = 1 if rest and rest[0].role == "user" else 0
        return [merge(opening + rest[:joins])._replace(role="user"), *rest[joins:]]
    if len(opening) > 1 and applied.use(ChatRule.JOIN_SYSTEM, opening[1].path):
        return [merge(opening), *rest]
    return opening + rest


def _with_system_in_results(messages: Sequence[Message], applied: AppliedRules) -> list[Message]:
    kept = list(messages[:1])
    for message in messages[1:]:
        if message.role in SYSTEM_ROLES and kept[-1].role == "tool":
            applied.use(ChatRule.LATE_SYSTEM_IN_RESULT, message.path)
            quoted = join("[System message: ", message.content, "]", separator="")
            kept[-1] = kept[-1]._replace(content=join(kept[-1].content, quoted))
        else:
            kept.append(message)
    return kept


def ensure_system(messages: Sequence[Message], applied: AppliedRules) -> Sequence[Message]:
    """Open the chat with a system message, for a template that shows tools only beside one."""
    first = messages[0]
    if first.role not in SYSTEM_ROLES and applied.use(ChatRule.SYSTEM_NEEDED, first.path):
        return [Message("system", "", first.path), *messages]
    return messages


def merge_runs(
    messages: Iterable[Message],
    applied: AppliedRules,
    roles: Collection[str] = ("user", "assistant"),
) -> Iterator[Message]:
    """Merge consecutive messages of one role, as the template needs."""
    if applied.rules.isdisjoint(map(_MERGES.get, roles)):
        yield from messages
        return
    for role, group in itertools.groupby(messages, lambda m: m.role):
        run = list(group)
        if len(run) > 1 and role in roles and applied.use(_MERGES[role], run[1].path):
            yield merge(run)
        else:
            yield from run


def fill_gaps(messages: Sequence[Message], applied: AppliedRules) -> Iterator[Message]:
    """Insert the user and assistant turns that the template requires and the chat lacks."""
    start = next((i for i, m in enumerate(messages) if m.role not in SYSTEM_ROLES), len(messages))
    yield from messages[:start]
    rest, path = messages[start:], messages[min(start, len(messages) - 1)].path
    if (rest and rest[0].role != "user" and applied.use(ChatRule.USER_FIRST, path)) or (
        not any(m.role == "user" for m in rest) and applied.use(ChatRule.USER_NEEDED, path)
    ):
        yield Message("user", "", path)
    if ChatRule.ANSWER_RESULTS not in applied.rules:
        yield from rest
        return
    is_calling = False
    for message in rest:
        if (
            is_calling
            and message.role == "user"
            and applied.use(ChatRule.ANSWER_RESULTS, message.path)
        ):
            yield Message("assistant", "OK.", message.path)
        if message.role not in SYSTEM_ROLES:
            is_calling = message.role == "tool" or bool(message.tool_calls)
        yield message


def merge(run: Sequence[Message]) -> Message:
    first = run[0]
    return first._replace(
        content=join(*(m.content for m in run)),
        name=first.name if all(m.name == first.name for m in run) else "",
        reasoning="\n\n".join(m.reasoning for m in run if m.reasoning),
        tool_calls=tuple(call for m in run for call in m.tool_calls),
    )


def join(*contents: Content, separator: str = "\n\n") -> Content:
    kept = [content for content in contents if content]
    if len(texts := [content for content in kept if isinstance(content, str)]) == len(kept):
        return separator.join(texts)
    parts: list[Part] = []
    for content in kept:
        parts += [separator] if parts else []
        parts += [content] if isinstance(content, str) else content
    return parts


def media_as_text(
    messages: Sequence[Message], marks: Mapping[Modality, str], *, in_place: bool
) -> list[Message]:
    """Replace each media part with its modality's mark, on a line of its own.

    This is for a template of strings. Such models were trained with the media before the question,
    so a message's media go first, grouped by modality as in vLLM. If text stands between two of
    them, it may say which is which, so the order is kept.
    """
    written = []
    for message in messages:
        if not isinstance(parts := message.content, str):
            lines = [part if isinstance(part, str) else marks[part.modality] for part in parts]
            places = [i for i, part in enumerate(parts) if not isinstance(part, str)]
            if places and places[-1] - places[0] < len(places) and not in_place:
                start, end = places[0], places[-1] + 1
                media = lines[start:end]
                lines = [*sorted(media, key=media.index), *lines[:start], *lines[end:]]
            message = message._replace(content="\n".join(filter(None, lines)))
        written.append(message)
    return written
