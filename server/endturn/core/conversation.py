"""A conversation, as every dialect hands it over. Only templates and upstreams see dicts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

Role = Literal["system", "developer", "user", "assistant", "tool"]
ERROR_LABEL = "Error: "


class ImagePart(NamedTuple):
    url: str
    path: str
    """Where it stands in the caller's body, for errors."""


Part = str | ImagePart
Content = str | list[Part]
"""One string, as most templates need, unless there are images."""


class CacheMark(NamedTuple):
    """Anthropic's `cache_control`, and where in a message the prefix that it caches ends."""

    end: int | None
    """An index into the content, or None for after all of the message."""
    control: Any


class PastCall(NamedTuple):
    id: str
    name: str
    arguments: str | dict[str, Any]
    """As the caller sent them. Text need not be valid JSON."""

    @property
    def arguments_text(self) -> str:
        given = self.arguments
        return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)

    def as_dict(self, arguments: object) -> dict[str, Any]:
        """In OpenAI's chat shape."""
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(NamedTuple):
    role: Role
    content: Content = ""
    path: str = "messages"
    """Where it stands in the caller's body, for errors."""
    name: str = ""
    reasoning: str = ""
    tool_calls: tuple[PastCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    """It is the result of a call that failed, and its content begins with `ERROR_LABEL`."""
    signed_reasoning: tuple[dict[str, Any], ...] = ()
    """Anthropic's thinking blocks, which only Anthropic can check, or read if they are redacted."""
    cache_marks: tuple[CacheMark, ...] = ()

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
        """In OpenAI's chat shape."""
        function = {"name": self.name, "description": self.description, "parameters": self.schema}
        strict = {"strict": True} if self.strict else {}
        return {"type": "function", "function": function | strict}


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None
    """The one tool that a required call must go to."""
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def images(self) -> list[ImagePart]:
        lists = (m.content for m in self.messages if not isinstance(m.content, str))
        return [part for parts in lists for part in parts if not isinstance(part, str)]


def place_marks(parts: Sequence[Part], marks: Sequence[CacheMark]) -> tuple[CacheMark, ...]:
    """Marks that count `parts`, as marks in what `join_parts` makes of them."""
    texts = [part for part in parts if isinstance(part, str)] if marks else []
    if len(texts) < len(parts):
        return tuple(marks)
    ends = list(accumulate((len(text) + 1 for text in texts), initial=-1))
    return tuple(CacheMark(ends[n] if n else None, control) for n, control in marks)


def join_parts(parts: Iterable[Part | None]) -> Content:
    """None stands for a part that was objected to."""
    kept = [part for part in parts if part is not None]
    texts = [part for part in kept if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(kept) else kept
