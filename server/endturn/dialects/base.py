"""What an API dialect supplies: a body that becomes a request, and a writer of its replies."""

from abc import abstractmethod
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


class Writer(Protocol):
    def whole(self, choices: list[Chunk]) -> dict[str, Any]:
        """The reply's body when it is not streamed."""

    def events(self, chunk: Chunk) -> bytes:
        """The server-sent events that a chunk makes, which may be none."""

    def keep_alive(self) -> bytes:
        """What resets a client's timer and adds nothing to the answer."""

    def last_events(self) -> bytes: ...

    def error_event(self, error: RequestError) -> bytes: ...


class ContextEdits(Protocol):
    async def apply(self, chat: Chat, count: TokenCounter | None, objections: Objections) -> Edited:
        """There is no `count` on an engine that has no tokenizer."""


class Body(DialectModel):
    TASK: ClassVar[Task | None] = None
    """What the model must do to serve this body. With None, any model can."""

    model: str | None = None
    request_id: Text = Field("", pattern=r"^[ -~]*$")  # vLLM writes it into log lines.


class GenerationBody(Body, GenerationParams):
    TASK = "generate"
    ID_PREFIX: ClassVar[str] = ""
    """What stands before the caller's request id in the reply's id."""

    stream: bool = False
    session_id: Text | None = None
    include_reasoning: bool = True

    @property
    def context_edits(self) -> ContextEdits | None:
        return None

    @abstractmethod
    def to_request(self, objections: Objections) -> Request: ...

    @abstractmethod
    def writer(self, model: str, reply: Reply, reply_id: str) -> Writer:
        """Without a `reply_id`, it makes one up."""


class SingleChoiceBody(GenerationBody):
    """A dialect whose reply is one message, with no room for the extras of a choice."""

    NO_PLACE_FOR: ClassVar[tuple[str, ...]] = (*NOT_WITH["chat"], *NOT_WITH["one message"])

    def params_for_one_choice(self, objections: Objections) -> GenerationParams:
        names = [name for name in self.NO_PLACE_FOR if name not in NOT_WITH["chat"]]
        return objections.strip(self, names, "it needs /v1/chat/completions.")


def event(data: dict[str, Any]) -> bytes:
    # ASCII only, since some clients also break lines at U+2028 and U+0085.
    return b"data: %b\n\n" % to_json(data, ensure_ascii=True)


def named_event(data: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), event(data))
