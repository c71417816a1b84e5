"""The one request that every dialect translates into."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from endturn.errors import RequestError
from endturn.params import NEUTRAL, GenerationParams

Message = dict[str, Any]
"""In OpenAI's chat shape. Content is one string, unless there are images: then it is a list of
`{"type": "text", "text": ...}` and `{"type": "image", "url": ..., "param": its field's name}`."""
Tool = dict[str, Any]
"""In OpenAI's chat shape."""


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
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

    def without_images(self) -> "Chat":
        def text_of(content: str | list[dict[str, Any]]) -> Any:
            if isinstance(content, str):
                return content
            return join_parts([part for part in content if part["type"] == "text"])

        messages = [message | {"content": text_of(message["content"])} for message in self.messages]
        return replace(self, messages=messages)


@dataclass(frozen=True, slots=True)
class JsonFormat:
    """The answer must be JSON that fits this schema."""

    schema: Mapping[str, Any]
    strict: bool = False


class Routing(NamedTuple):
    """What proxies and tracers say of a request. None of it changes the answer."""

    request_id: str = ""
    session_id: str | None = None
    data_parallel_rank: int | None = None
    trace_headers: Mapping[str, str] | None = None


NO_ROUTING = Routing()


@dataclass(frozen=True, slots=True)
class Request:
    prompts: Sequence[Chat] | Sequence[str] | Sequence[list[int]]
    """One chat, or any number of texts or of token id lists."""
    params: GenerationParams
    stream: bool = False
    response_format: JsonFormat | None = None
    default_max_tokens: int | None = None
    adapter: str | None = None
    running_usage: bool = False
    """The caller wants usage in every chunk."""
    routing: Routing = NO_ROUTING

    @property
    def has_schemas(self) -> bool:
        first = self.prompts[0]
        has_tools = isinstance(first, Chat) and first.tools
        return bool(self.response_format or self.params.structured_outputs or has_tools)

    @property
    def sequences(self) -> int:
        """The most engine sequences that it occupies at once."""
        params = self.params
        return len(self.prompts) * max(params.n, params.best_of or 1, params.beam_width)


class Objections:
    """What a request asked for and will not get: refused when strict, and otherwise named."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self.ignored: list[str] = []
        self.spelling: dict[str, str] = {}
        """The caller's name for a field, where it is not ours."""

    def unsupported(self, param: str, reason: str) -> None:
        if "--" not in reason:  # Otherwise it names a better way out already.
            reason += " Remove it, or start the server with --on-unsupported warn."
        self.refuse(RequestError(param, reason, code="unsupported_parameter"))

    def strip(
        self, params: GenerationParams, names: Iterable[str], reason: str
    ) -> GenerationParams:
        """Object to each of these parameters that is asked for, and go on without them."""
        asked = [name for name in names if params.asks_for(name)]
        for name in asked:
            self.unsupported(name, reason)
        return params.model_copy(update={name: NEUTRAL[name] for name in asked})

    def refuse(self, error: RequestError) -> None:
        if self.strict:
            raise error
        self.ignore(error.param or "")

    def ignore(self, param: str) -> None:
        self.ignored.append(self._spell(param))

    def respell(self, error: RequestError) -> RequestError:
        """The same error, under the name that the caller used."""
        if error.param:
            error.param = self._spell(error.param)
        return error

    def _spell(self, param: str) -> str:
        head = param.partition(".")[0].partition("[")[0]
        return self.spelling.get(head, head) + param[len(head) :]


def join_parts(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """A message's content: one string, as most templates need, unless there are images."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def past_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(
    name: str, description: str, parameters: dict[str, Any] | None, strict: bool
) -> Tool:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
