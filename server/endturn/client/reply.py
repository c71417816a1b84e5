"""A chat completion, streamed or whole, reduced to what the probes compare."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from httpx_sse import ServerSentEvent
from pydantic import BaseModel, Field, JsonValue

# Far above the average of any tokenizer, for servers that send many tokens in one event.
CHARS_PER_TOKEN = 12


class Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        return (self.reasoning or self.reasoning_content or "") + (self.content or "")


class TokenLogprob(BaseModel):
    top_logprobs: list[JsonValue] | None = None


class Logprobs(BaseModel):
    content: list[TokenLogprob] | None = None


class Choice(BaseModel):
    index: int | None = None
    message: Message | None = None
    delta: Message | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None

    @property
    def said(self) -> Message:
        return self.delta or self.message or Message()


class Usage(BaseModel):
    completion_tokens: int | None = None


class Chunk(BaseModel):
    """One event of a stream. A whole reply reads as a stream of one."""

    choices: list[Choice] = Field(default_factory=list)
    usage: Usage | None = None
    error: JsonValue = None


@dataclass(frozen=True, slots=True)
class Reply:
    text: str  # Reasoning and answer: sampling shows in both.
    answer: str
    finish: str | None  # None when we hung up.
    tokens: int | None  # As the server counts them, if it does.
    choices: int
    alternatives: tuple[int, ...]  # The length of top_logprobs, for each token with a logprob.

    @property
    def stopped(self) -> bool:
        """Whether it ended before any limit, the server's or ours."""
        return self.finish not in (None, "length")

    @property
    def size(self) -> int:
        """The token count, or a generous estimate of it."""
        return self.tokens or len(self.text) // 3 + 1


def assemble(chunks: list[Chunk]) -> Reply:
    choices = [choice for chunk in chunks for choice in chunk.choices]
    first = [choice for choice in choices if not choice.index]
    finishes = [choice.finish_reason for choice in first if choice.finish_reason]
    counts = [chunk.usage.completion_tokens for chunk in chunks if chunk.usage]
    rows = [row for choice in first if choice.logprobs for row in choice.logprobs.content or ()]
    return Reply(
        text="".join(choice.said.text for choice in first),
        answer="".join(choice.said.content or "" for choice in first),
        finish=finishes[-1] if finishes else None,
        tokens=counts[-1] if counts else None,
        choices=len({choice.index or 0 for choice in choices}),
        alternatives=tuple(len(row.top_logprobs or ()) for row in rows),
    )


def read_events(messages: Iterable[ServerSentEvent], limit: int) -> Iterator[Chunk]:
    """The events of a stream, until it ends or is plainly past `limit` tokens."""
    characters = 0
    for events, data in enumerate(filter(None, (each.data.strip() for each in messages)), 1):
        if data == "[DONE]":
            return
        chunk = Chunk.model_validate_json(data)
        yield chunk
        characters += sum(len(choice.said.text) for choice in chunk.choices)
        # The role, the finish reason and the usage may each take an event of their own.
        if events > limit + 3 or characters > limit * CHARS_PER_TOKEN:
            return
