"""A Responses input, as chat messages."""

from pydantic import Field

from endturn.conversation import Content, ImagePart, Message, Part, PastCall, join_parts
from endturn.dialects.chat.messages import CACHE_HINTS, known_role
from endturn.dialects.fields.model import DialectModel
from endturn.dialects.validation import required
from endturn.errors import RequestError, shorten
from endturn.objections import Objections, indispensable
from endturn.params import Items

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def needs_state(param: str) -> RequestError:
    """Never merely ignored: the model would answer without part of the conversation."""
    return indispensable(param, "endturn stores nothing. Send the whole conversation as input.")


class InputPart(DialectModel):
    HINTS = CACHE_HINTS | {"detail"}

    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_id: str | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in ("input_text", "input_image")

    def to_part(self, path: str, objections: Objections) -> Part | None:
        if self.file_id:
            raise needs_state(f"{path}.file_id")
        if self.type == "input_image":
            return ImagePart(required(self.image_url, f"{path}.image_url"), path)
        if self.type in _TEXT_PARTS:
            return required(self.text, f"{path}.text")
        if self.type == "refusal":
            return self.refusal or ""
        objections.unsupported(path, f"a part of type '{shorten(self.type)}' cannot be read.")
        return None


class Item(DialectModel):
    HINTS = frozenset({"status", "phase"})

    type: str | None = Field(None, examples=["message", "function_call", "function_call_output"])
    id: str | None = None
    role: str | None = None
    content: str | Items[InputPart] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = "{}"
    output: str | Items[InputPart] | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.role == "assistant" or self.type not in (
            None,
            "message",
            "function_call_output",
        )


def to_messages(items: list[Item], objections: Objections) -> list[Message]:
    messages: list[Message] = []

    def turn(path: str) -> Message:
        """A thought, a text and calls are items of their own here, and one message in a chat."""
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant", "", path))
        return messages[-1]

    for i, item in enumerate(items):
        path = f"input[{i}]"
        kind = item.type or ("item_reference" if item.id and not item.role else "message")
        if kind == "message":
            role = known_role(required(item.role, f"{path}.role"), path, objections)
            content = _content(item.content, f"{path}.content", objections)
            if role == "assistant" and not turn(path).content:
                messages[-1] = messages[-1]._replace(content=content)
            else:
                messages.append(Message(role, content, path))
        elif kind == "function_call":
            call = PastCall(item.call_id, required(item.name, f"{path}.name"), item.arguments)
            calls = (*turn(path).tool_calls, call)
            messages[-1] = messages[-1]._replace(tool_calls=calls)
        elif kind == "function_call_output":
            content = _content(item.output, f"{path}.output", objections)
            messages.append(Message("tool", content, path, tool_call_id=item.call_id))
        elif kind == "reasoning":
            thought = _content(item.content or "", path, objections)
            if isinstance(thought, str) and thought:
                thought = turn(path).reasoning + thought
                messages[-1] = messages[-1]._replace(reasoning=thought)
        elif kind == "item_reference":
            raise needs_state(path)
        else:
            objections.unsupported(path, f"an item of type '{shorten(kind)}' cannot be read.")
    return messages


def _content(content: str | list[InputPart] | None, path: str, objections: Objections) -> Content:
    if isinstance(content := required(content, path), str):
        return content
    return join_parts(part.to_part(f"{path}[{i}]", objections) for i, part in enumerate(content))
