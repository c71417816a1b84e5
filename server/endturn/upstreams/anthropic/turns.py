"""Chat messages, as Anthropic's system prompt and turns."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from pydantic_core import from_json

from endturn.conversation import Message, PastCall
from endturn.errors import RequestError, shorten
from endturn.objections import Objections
from endturn.upstreams.transport import Json

_ROLES = {"developer": "system", "tool": "user"}
_MEDIA_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def conversation_fields(messages: Sequence[Message], objections: Objections) -> Json:
    """Neighbours of one role become one turn: a turn's tool results must arrive together."""
    turns = [
        {"role": role, "content": [block for m in group for block in _blocks(m, objections)]}
        for role, group in groupby(messages, _role)
    ]
    turns = [turn for turn in turns if turn["content"]]  # The API refuses an empty one.
    system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else None
    if not turns:
        raise RequestError("messages", "the anthropic engine needs a message from the user.")
    return {"messages": turns, "system": system}


def _role(message: Message) -> str:
    return _ROLES.get(message.role, message.role)


def _blocks(message: Message, objections: Objections) -> list[Json]:
    # Past reasoning stays out: the API takes back only thinking that it has signed.
    content = list(_content(message, objections))
    if message.role == "tool":
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}]
    return content + [_tool_use(call) for call in message.tool_calls]


def _content(message: Message, objections: Objections) -> Iterator[Json]:
    for part in message.parts:
        if isinstance(part, str):
            if part:
                yield {"type": "text", "text": part}
        elif _role(message) == "user":
            yield {"type": "image", "source": _image_source(part.url.strip(), part.path)}
        else:
            reason = "the anthropic engine takes images only from the user and from tools."
            objections.unsupported(part.path, reason)


def _image_source(url: str, param: str) -> Json:
    if url[:5].lower() != "data:":
        return {"type": "url", "url": url}
    header, _, data = url[5:].partition(",")
    media_type = header.partition(";")[0].lower()
    if media_type not in _MEDIA_TYPES:
        reason = f"its type is '{shorten(media_type)}'. Use one of {', '.join(_MEDIA_TYPES)}."
        raise RequestError(param, reason, code="invalid_image")
    return {"type": "base64", "media_type": media_type, "data": data}


def _tool_use(call: PastCall) -> Json:
    name, arguments = call.name, call.arguments
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments or "{}", allow_inf_nan=False)
        except ValueError as error:
            reason = f"the arguments of a past call to '{shorten(name)}' are not JSON: {error}."
            raise RequestError("messages", reason) from None
    return {"type": "tool_use", "id": call.id, "name": name, "input": arguments}
