"""Chat messages, in all the forms that clients send."""

from typing import Any

from pydantic import Field, model_validator

from endturn.core.conversation import (
    MODALITIES,
    ROLES,
    CacheMark,
    Content,
    MediaPart,
    Message,
    Part,
    PastCall,
    Role,
    join_parts,
    place_marks,
)
from endturn.core.errors import did_you_mean, shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.unknown_fields import DialectModel
from endturn.dialects.validation import required

CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})
_URL_FIELDS = {f"{modality}_url": modality for modality in MODALITIES}
_CONTENT_FIELDS = frozenset({"text", "input_audio", *_URL_FIELDS})
# vLLM also takes these types, which are the Responses API's.
_FIELD_OF_TYPE = {"input_text": "text", "output_text": "text", "input_image": "image_url"}


def known_role(role: str, path: str, objections: Objections) -> Role:
    """Return the role. An unknown role is reported, and read as 'user' if that is allowed."""
    if role in ROLES:
        return role
    hint = did_you_mean(role, ROLES) or f" Use one of {', '.join(ROLES)}."
    objections.unknown(f"{path}.role", f"unknown role '{shorten(role)}'.{hint}")
    return "user"


class MediaUrl(DialectModel):
    HINTS = frozenset({"detail"})

    url: str


class InputAudio(DialectModel):
    data: str
    # The format becomes part of a data: URL. What the file is, its own bytes decide.
    format: str = Field("wav", pattern=r"^[\w.+-]{1,32}$")

    def to_part(self, path: str) -> MediaPart:
        return MediaPart(f"data:audio/{self.format};base64,{self.data}", path, "audio", self.format)


class ChatPart(DialectModel):
    HINTS = CACHE_HINTS

    type: str = Field("text", examples=["text", *_URL_FIELDS, "input_audio"])
    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    audio_url: MediaUrl | str | None = None
    video_url: MediaUrl | str | None = None
    input_audio: InputAudio | None = None
    thinking: Any = None
    cache_control: Any = None

    @model_validator(mode="before")
    @classmethod
    def _wrap_text(cls, data: Any) -> Any:
        return {"text": data} if isinstance(data, str) else data  # vLLM takes a bare string.

    @property
    def reasoning(self) -> str | None:
        """The text of a `thinking` part, which is how Mistral's clients send past reasoning."""
        return self.thinking if self.type == "thinking" and isinstance(self.thinking, str) else None

    @property
    def allows_unknown_keys(self) -> bool:
        # A part of another type is refused as a whole, which is clearer than naming its keys.
        return self.type not in _CONTENT_FIELDS and self.type not in ("input_text", "input_image")

    def to_part(self, path: str, objections: Objections) -> Part | None:
        given = self.model_fields_set & _CONTENT_FIELDS
        field = _FIELD_OF_TYPE.get(self.type, self.type)
        if "type" not in self.model_fields_set and len(given) == 1:
            [field] = given  # vLLM lets a part's one field stand for its type.
        if field not in _CONTENT_FIELDS and field != "refusal":
            reason = f"a part of type '{shorten(field)}' is not supported."
            objections.reject_unless_warn(path, reason)
            return None
        value = required(getattr(self, field), f"{path}.{field}")
        for other in (given | self.model_fields_set & {"thinking"}) - {field}:
            if getattr(self, other) is not None:
                objections.reject_unless_warn(f"{path}.{other}", "it belongs in a separate part.")
        if field in _URL_FIELDS:
            return MediaPart(getattr(value, "url", value), path, _URL_FIELDS[field])
        return value.to_part(path) if field == "input_audio" else str(value)


class CalledFunction(DialectModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ChatCall(DialectModel):
    id: str = ""
    function: CalledFunction


class ChatMessage(DialectModel):
    HINTS = CACHE_HINTS

    role: str = Field(examples=["user", "system", "developer", "assistant", "tool"])
    content: str | Items[ChatPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ChatCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    audio: Any = None
    cache_control: Any = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.role == "assistant"

    def to_message(self, path: str, objections: Objections) -> Message:
        # The role `function` and `function_call` are the old names of `tool` and `tool_calls`.
        role = "tool" if self.role == "function" else self.role
        content, marks = self._content(path, objections)
        if self.cache_control:
            marks += (CacheMark(None, self.cache_control),)
        reasoning = self.reasoning or self.reasoning_content or ""
        if role == "assistant" and isinstance(self.content, list):
            thoughts = (reasoning, *(part.reasoning for part in self.content))
            reasoning = "\n".join(dict.fromkeys(filter(None, thoughts)))
        calls = [PastCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        if self.function_call:
            calls.append(PastCall("", self.function_call.name, self.function_call.arguments))
        if self.audio:
            objections.reject_unless_warn(f"{path}.audio", "no past reply's audio is stored.")
        if role != "assistant" and (calls or reasoning):
            for field in ("tool_calls", "function_call", "reasoning", "reasoning_content"):
                if getattr(self, field):
                    reason = "only an assistant's message can have it."
                    objections.reject_unless_warn(f"{path}.{field}", reason)
            calls, reasoning = [], ""
        name, call_id = self.name or "", self.tool_call_id or ""
        return Message(
            role, content, path, name, reasoning, tuple(calls), call_id, cache_marks=marks
        )

    def _content(self, path: str, objections: Objections) -> tuple[Content, tuple[CacheMark, ...]]:
        if self.role in ("system", "developer", "user"):
            required(self.content, f"{path}.content")
        if not isinstance(self.content, list):
            return self.content or self.refusal or "", ()
        parts: list[Part] = []
        marks: list[CacheMark] = []
        for i, given in enumerate(self.content):
            if self.role == "assistant" and given.reasoning is not None:
                continue
            if (part := given.to_part(f"{path}.content[{i}]", objections)) is not None:
                parts.append(part)
            if given.cache_control:
                marks.append(CacheMark(len(parts), given.cache_control))
        return join_parts(parts), place_marks(parts, marks)
