"""Chat messages as clients really send them, and as templates want them."""

from typing import Any

from pydantic import Field

from endturn.dialects.validation import DialectModel, required
from endturn.errors import RequestError, did_you_mean, shorten
from endturn.params import Items
from endturn.request import Message, Objections, join_parts, past_call

ROLES = ("system", "developer", "user", "assistant", "tool")
CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})


def known_role(role: str, path: str, objections: Objections) -> str:
    if role in ROLES:
        return role
    hint = did_you_mean(role, ROLES) or f" Use one of {', '.join(ROLES)}."
    reason = f"unknown role '{shorten(role)}'.{hint}"
    objections.refuse(RequestError(f"{path}.role", reason, code="unknown_parameter"))
    return "user"


class ImageUrl(DialectModel):
    HINTS = frozenset({"detail"})

    url: str


class Part(DialectModel):
    HINTS = CACHE_HINTS

    type: str = Field("text", examples=["text", "image_url"])
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        # A part of another kind is refused whole, which says more than naming one of its keys.
        return self.type not in ("text", "image_url")

    def to_part(self, path: str, objections: Objections) -> dict[str, Any] | None:
        if self.type not in ("text", "refusal", "image_url"):
            objections.unsupported(path, f"a part of type '{shorten(self.type)}' cannot be read.")
            return None
        value = required(getattr(self, self.type), f"{path}.{self.type}")
        for other in self.model_fields_set & {"text", "image_url"} - {self.type}:
            objections.unsupported(f"{path}.{other}", "it belongs in a part of its own.")
        if self.type == "image_url":
            return {"type": "image", "url": getattr(value, "url", value), "param": path}
        return {"type": "text", "text": value}


class CalledFunction(DialectModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(DialectModel):
    id: str = ""
    function: CalledFunction


class ChatMessage(DialectModel):
    HINTS = CACHE_HINTS

    role: str = Field(json_schema_extra={"enum": list(ROLES)})
    content: str | Items[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.role == "assistant"

    def to_message(self, path: str, objections: Objections) -> Message:
        role = known_role(self.role, path, objections)
        message: Message = {"role": role, "content": self._content(path, objections)}
        if self.name:
            message["name"] = self.name
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        thought = self.reasoning or self.reasoning_content
        if role != "assistant" and (self.tool_calls or thought):
            field = "tool_calls" if self.tool_calls else "reasoning"
            objections.unsupported(f"{path}.{field}", "only an assistant's message can have it.")
            return message
        if thought:
            message["reasoning"] = thought
        if self.tool_calls:
            message["tool_calls"] = [
                past_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ]
        return message

    def _content(self, path: str, objections: Objections) -> str | list[dict[str, Any]]:
        if self.role in ("system", "developer", "user"):
            required(self.content, f"{path}.content")
        if not isinstance(self.content, list):
            return self.content or self.refusal or ""
        parts = (p.to_part(f"{path}.content[{i}]", objections) for i, p in enumerate(self.content))
        return join_parts([part for part in parts if part])
