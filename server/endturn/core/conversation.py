"""The conversation that every dialect translates into. Only templates and upstreams use dicts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple, get_args

Role = Literal["system", "developer", "user", "assistant", "tool"]
ROLES: tuple[Role, ...] = get_args(Role)
Modality = Literal["image", "audio", "video"]
MODALITIES: tuple[Modality, ...] = ("image", "audio", "video")
ERROR_LABEL = "Error: "


class MediaPart(NamedTuple):
    """An image, an audio clip or a video in a message."""

    url: str
    path: str
    """Its path in the request body, for error messages."""
    modality: Modality = "image"
    audio_format: str = ""
    """The `format` of audio that came as `input_audio`, in which form an upstream gets it."""
    size: tuple[int, ...] = ()
    """For a renderer that needs it: an image's width and height, or a clip's samples and rate."""


Part = str | MediaPart
Content = str | list[Part]
"""A list only if there are media. Text alone is one string, which most templates need."""


class CacheMark(NamedTuple):
    """Anthropic's `cache_control`, with the place in a message where the cached prefix ends."""

    end: int | None
    """An index into the content, or None for the end of the whole message."""
    control: Any


class PastCall(NamedTuple):
    """A tool call that the assistant made earlier in the conversation."""

    id: str
    name: str
    arguments: str | dict[str, Any]
    """The arguments as the caller sent them. A string need not be valid JSON."""

    @property
    def arguments_text(self) -> str:
        given = self.arguments
        return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)

    def as_dict(self, arguments: object) -> dict[str, Any]:
        """Convert to OpenAI's chat format."""
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(NamedTuple):
    role: str
    """One of `ROLES`, or any text from a chat request. The backend checks the latter."""
    content: Content = ""
    path: str = "messages"
    """Its path in the request body, for error messages."""
    name: str = ""
    reasoning: str = ""
    tool_calls: tuple[PastCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    """Whether this is the result of a failed call. The content then begins with `ERROR_LABEL`."""
    signed_thoughts: tuple[dict[str, Any], ...] = ()
    """Anthropic's thinking blocks. Only Anthropic can verify them, or read redacted ones."""
    cache_marks: tuple[CacheMark, ...] = ()
    found_tools: "tuple[Tool, ...]" = ()
    """The tools that a search found, if this is its result."""

    @property
    def parts(self) -> list[Part]:
        return [self.content] if isinstance(self.content, str) else self.content


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None
    strict: bool = False
    path: str = "tools"
    cache_control: Any = None

    @property
    def schema(self) -> Mapping[str, Any]:
        return self.parameters or {"type": "object", "properties": {}}

    def as_dict(self) -> dict[str, Any]:
        """Convert to OpenAI's chat format."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        strict = {"strict": True} if self.strict else {}
        return {"type": "function", "function": function | strict}


@dataclass(frozen=True, slots=True)
class Chat:
    """The messages, tools and template settings from which a chat prompt is rendered."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    """The tools that the reply may call."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    """The one tool that a required call must go to."""
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    barred_tools: Sequence[Tool] = ()
    """The conversation's other tools, which this reply may not call."""
    listed_tools: Sequence[Tool] | None = None
    """The tools that earlier prompts listed, if those differ from `tools`.

    A prompt that lists these, and defines each found tool in its search's result, starts as the
    earlier ones did. With None, a prompt lists `tools` and defines nothing elsewhere.
    """
    keeps_reasoning: str = ""
    """The path of the field that asks for the reasoning of all past turns to be shown, if any."""

    @property
    def media(self) -> list[MediaPart]:
        lists = (m.content for m in self.messages if not isinstance(m.content, str))
        return [part for parts in lists for part in parts if not isinstance(part, str)]


def place_marks(parts: Sequence[Part], marks: Sequence[CacheMark]) -> tuple[CacheMark, ...]:
    """Convert marks that index `parts` into marks that index `join_parts(parts)`."""
    texts = [part for part in parts if isinstance(part, str)] if marks else []
    if len(texts) < len(parts):
        return tuple(marks)
    ends = list(accumulate((len(text) + 1 for text in texts), initial=-1))
    return tuple(CacheMark(ends[n] if n else None, control) for n, control in marks)


def join_parts(parts: Iterable[Part | None]) -> Content:
    """Join text parts into one string, unless there are media. None is a dropped part."""
    kept = [part for part in parts if part is not None]
    texts = [part for part in kept if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(kept) else kept
