"""Reads a chat completion, streamed or whole, into what `endturn check`'s probes compare."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from httpx_sse import ServerSentEvent
from pydantic import AliasPath, BaseModel, Field, JsonValue

# This limits servers that send many tokens per event. It is far above any tokenizer's average.
_CHARS_PER_TOKEN = 12


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        return (self.reasoning or self.reasoning_content or "") + (self.content or "")


class _TokenLogprob(BaseModel):
    top_logprobs: list[JsonValue] | None = None


class _ReplyChoice(BaseModel):
    index: int | None = None
    message: _Message | None = None
    delta: _Message | None = None
    scores: list[_TokenLogprob] | None = Field(
        None, validation_alias=AliasPath("logprobs", "content")
    )
    finish_reason: str | None = None

    @property
    def output(self) -> _Message:
        return self.delta or self.message or _Message()


class ReplyEvent(BaseModel):
    """One event of a stream. A whole reply is read as a single event."""

    choices: list[_ReplyChoice] = Field(default_factory=list)
    tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))
    error: JsonValue = None


@dataclass(frozen=True, slots=True)
class ProbeReply:
    text: str  # The reasoning and the answer, since sampling affects both.
    answer: str
    finish: str | None  # None if we closed the stream early.
    tokens: int | None  # The server's count, if it gave one.
    choices: int
    alternatives: tuple[int, ...]  # The length of top_logprobs, for each token with a logprob.

    @property
    def stopped(self) -> bool:
        """Whether the reply ended before any length limit, the server's or ours."""
        return self.finish not in (None, "length")

    @property
    def size(self) -> int:
        """The token count, or a generous estimate of it."""
        return self.tokens or len(self.text) // 3 + 1


def assemble(events: list[ReplyEvent]) -> ProbeReply:
    """Join the events into the reply's first choice, and count the choices."""
    choices = [choice for event in events for choice in event.choices]
    first = [choice for choice in choices if not choice.index]
    finishes = [choice.finish_reason for choice in first if choice.finish_reason]
    counts = [event.tokens for event in events if event.tokens is not None]
    rows = [row for choice in first for row in choice.scores or ()]
    return ProbeReply(
        text="".join(choice.output.text for choice in first),
        answer="".join(choice.output.content or "" for choice in first),
        finish=finishes[-1] if finishes else None,
        tokens=counts[-1] if counts else None,
        choices=len({choice.index or 0 for choice in choices}),
        alternatives=tuple(len(row.top_logprobs or ()) for row in rows),
    )


def read_events(messages: Iterable[ServerSentEvent], limit: int) -> Iterator[ReplyEvent]:
    """Yield a stream's events, until it ends or is clearly past `limit` tokens."""
    characters = 0
    for count, data in enumerate(filter(None, (each.data.strip() for each in messages)), 1):
        if data == "[DONE]":
            return
        event = ReplyEvent.model_validate_json(data)
        yield event
        characters += sum(len(choice.output.text) for choice in event.choices)
        # The role, the finish reason and the usage may each take an event of their own.
        if count > limit + 3 or characters > limit * _CHARS_PER_TOKEN:
            return
