"""What an API dialect supplies: a body that becomes a request, and a writer of its replies."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from pydantic import Field
from pydantic_core import to_json

from endturn.core.chunk import Chunk
from endturn.core.conversation import Chat
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import NOT_WITH, GenerationParams, Text
from endturn.core.reply import Reply
from endturn.core.request import Edited, Request, Task, TokenCounter
from endturn.dialects.unknown_fields import DialectModel

# Codex and Claude Code name their conversation in these objects, which outlast a proxy that drops
# their headers.
_IDS_IN_METADATA = (("client_metadata", "thread_id"), ("metadata", "user_id"))
_MAX_CACHE_KEY_LENGTH = 1024


class Writer(Protocol):
    """Writes one reply in a dialect's format, whole or as server-sent events."""

    id: str
    """The reply's id."""

    def whole(self, choices: list[Chunk]) -> dict[str, Any]:
        """Return the body of a reply that is not streamed."""

    def events(self, chunk: Chunk) -> bytes:
        """Return the events for a chunk. There may be none."""

    def keep_alive(self) -> bytes:
        """Return bytes that reset a client's timeout and add nothing to the answer."""

    def last_events(self) -> bytes: ...

    def error_event(self, error: RequestError) -> bytes: ...


MakeWriter = Callable[[str, Reply, str], Writer]
"""A function like `GenerationBody.writer`."""


class ContextEdits(Protocol):
    async def apply(
        self,
        chat: Chat,
        count: TokenCounter | None,
        context_length: int | None,
        objections: Objections,
    ) -> Edited:
        """Shorten the chat. `count` is None on an engine that has no tokenizer."""


class Body(DialectModel):
    """The JSON of a request to any route that uses a model."""

    TASK: ClassVar[Task | None] = None
    """What the model must do to serve this body. With None, any model can."""

    model: str | None = None
    request_id: Text = Field("", pattern=r"^[ -~]*$")  # vLLM writes it into log lines.


class GenerationBody(Body, GenerationParams):
    """The JSON of a request to generate text. Each dialect has a subclass."""

    TASK = "generate"
    ID_PREFIX: ClassVar[str] = ""
    """The reply's id is this prefix followed by the caller's request id."""

    stream: bool = False
    session_id: Text | None = None
    include_reasoning: bool = True

    @property
    def context_edits(self) -> ContextEdits | None:
        return None

    @property
    def cache_key(self) -> str:
        """The hint that groups this prompt with others for caching, or "" if there is none."""
        if not (hints := self.model_extra):
            return ""
        ids = [hints[a].get(b) for a, b in _IDS_IN_METADATA if isinstance(hints.get(a), dict)]
        texts = (key for key in (*ids, hints.get("prompt_cache_key")) if isinstance(key, str))
        return " ".join(text[:_MAX_CACHE_KEY_LENGTH] for text in texts)

    def translate(self, objections: Objections) -> tuple[Request, MakeWriter]:
        """Return the request, and the function that makes the writer of its reply."""
        return self.to_request(objections), self.writer

    @abstractmethod
    def to_request(self, objections: Objections) -> Request: ...

    @abstractmethod
    def writer(self, model: str, reply: Reply, reply_id: str) -> Writer:
        """Make the reply's writer. If `reply_id` is empty, the reply gets a new id."""


class SingleChoiceBody(GenerationBody):
    """The body of a dialect whose reply is one message, without a chat choice's extra fields."""

    NO_PLACE_FOR: ClassVar[tuple[str, ...]] = NOT_WITH["one message"]

    def params_for_one_choice(self, objections: Objections) -> GenerationParams:
        """Return the parameters, after objecting to those whose results the reply cannot carry."""
        return objections.strip(self, self.NO_PLACE_FOR, "it needs /v1/chat/completions.")


def event(data: dict[str, Any]) -> bytes:
    # Events are ASCII, since some clients also break lines at U+2028 and U+0085.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)


def named_event(data: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), event(data))
