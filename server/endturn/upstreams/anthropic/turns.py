"""Converts chat messages into Anthropic's system prompt and turns."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby

from endturn.core.conversation import ERROR_LABEL, Content, Message, Part, PastCall
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import Objections
from endturn.upstreams.transport import Json, json_object

_ROLES = {"developer": "system", "tool": "user"}
_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_NOT_IN_ID = re.compile(r"[^A-Za-z0-9_-]")


def conversation_fields(messages: Sequence[Message], objections: Objections) -> Json:
    """Return `messages` and `system`, with neighbouring messages of one role as one turn.

    The API requires a turn's tool results to arrive together.
    """
    if any(message.reasoning and not message.signed_thoughts for message in messages):
        objections.ignore("messages[].reasoning")  # The API accepts only reasoning that it signed.
    ids = _CallIds()
    turns: list[Json] = [
        {"role": role, "content": [block for m in group for block in _blocks(m, ids, objections)]}
        for role, group in groupby(messages, _role)
    ]
    turns = [turn for turn in turns if turn["content"]]  # The API refuses an empty turn.
    system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else None
    if not turns:
        raise RequestError("messages", "the anthropic engine needs a message from the user.")
    last = turns[-1]["content"][-1]
    if turns[-1]["role"] == "assistant" and last.get("text", "")[-1:].isspace():
        last["text"] = last["text"].rstrip()  # The API refuses to continue after whitespace.
        objections.ignore(f"{messages[-1].path}.content")
    return {"messages": turns, "system": system}


class _CallIds:
    """Makes tool call ids plain and unique, as the API requires. Later calls never change one."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._unanswered: defaultdict[str, deque[str]] = defaultdict(deque)

    def for_calls(self, calls: Sequence[PastCall]) -> list[str]:
        self._unanswered.clear()
        return [self._new(call.id) for call in calls]

    def for_result(self, given: str) -> str:
        waiting = self._unanswered[given]
        return waiting.popleft() if waiting else given

    def _new(self, given: str) -> str:
        id = _NOT_IN_ID.sub("_", given) or "call"
        while id in self._used:
            id += f"_{len(self._used)}"
        self._used.add(id)
        self._unanswered[given].append(id)
        return id


def _role(message: Message) -> str:
    return _ROLES.get(message.role, message.role)


def _blocks(message: Message, ids: _CallIds, objections: Objections) -> list[Json]:
    if message.role == "tool":
        blocks = [_tool_result(message, ids, objections)]
    else:
        blocks, start = [], 0
        for end, control in message.cache_marks:
            if end is not None:
                blocks += _content(message, message.content[start:end], objections)
                start = end + isinstance(message.content, str)  # A line break joined the texts.
                _mark(blocks, control)
        blocks += _content(message, message.content[start:], objections)
        if calls := message.tool_calls:
            blocks += map(_tool_use, calls, ids.for_calls(calls))
    for end, control in message.cache_marks:
        if end is None or message.role == "tool":
            _mark(blocks, control)
    return [*message.signed_thoughts, *blocks]


def _mark(blocks: list[Json], control: object) -> None:
    if blocks:
        blocks[-1]["cache_control"] = control


def _content(message: Message, content: Content, objections: Objections) -> Iterator[Json]:
    parts: list[Part] = [content] if isinstance(content, str) else content
    for part in parts:
        if isinstance(part, str):
            if part.strip():  # The API refuses a blank block.
                yield {"type": "text", "text": part}
        elif part.modality != "image":
            reason = f"the anthropic engine takes no {part.modality}."
            if message.role != "tool":
                objections.reject_unless_warn(part.path, reason)
                continue
            objections.reject_if_strict(part.path, reason)  # An agent cannot take a result back.
            yield {"type": "text", "text": f"[The {part.modality} was left out here.]"}
        elif _role(message) == "user":
            yield {"type": "image", "source": _image_source(part.url.strip(), part.path)}
        else:
            reason = "the anthropic engine takes images only from the user and from tools."
            objections.reject_unless_warn(part.path, reason)


def _image_source(url: str, param: str) -> Json:
    if url[:5].lower() != "data:":
        return {"type": "url", "url": url}
    header, _, data = url[5:].partition(",")
    media_type = header.partition(";")[0].lower()
    if media_type not in _MEDIA_TYPES:
        reason = f"its type is '{shorten(media_type)}'. Use one of {', '.join(_MEDIA_TYPES)}."
        raise RequestError(param, reason, code="invalid_image")
    return {"type": "base64", "media_type": media_type, "data": data}


def _tool_result(message: Message, ids: _CallIds, objections: Objections) -> Json:
    content = message.content
    block: Json = {"type": "tool_result", "tool_use_id": ids.for_result(message.tool_call_id)}
    if message.is_error:
        bare = content.removeprefix(ERROR_LABEL) if isinstance(content, str) else content[1:]
        block["is_error"] = True
        if isinstance(bare, list) or bare.strip():  # The API refuses an error with no content.
            content = bare
    return block | {"content": list(_content(message, content, objections))}


def _tool_use(call: PastCall, id: str) -> Json:
    given = call.arguments
    arguments = json_object(given.strip() or "{}", finite=True) if isinstance(given, str) else given
    # The call stays in the history, so a refusal would block every later turn.
    if arguments is None:
        arguments = {"INVALID_JSON": given}
    return {"type": "tool_use", "id": id, "name": call.name, "input": arguments}
