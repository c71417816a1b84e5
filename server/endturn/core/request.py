"""What the dialects translate their bodies into, for each task, and what a transcription gives."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from endturn.core.cache import scoped_salt
from endturn.core.conversation import Chat
from endturn.core.params import GenerationParams

Task = Literal["generate", "embed", "score", "transcribe", "classify", "pool"]
"""What a model does, which decides the routes that it can serve."""


@dataclass(frozen=True, slots=True)
class JsonFormat:
    """The answer must be JSON that fits this schema."""

    schema: Mapping[str, Any]
    strict: bool = False


class Routing(NamedTuple):
    """What keys, proxies and tracers say of a request. None of it changes the answer."""

    request_id: str = ""
    session_id: str | None = None
    data_parallel_rank: int | None = None
    trace_headers: Mapping[str, str] | None = None
    cache_scope: str = ""
    """Requests share cached work only within one scope. It is empty where all may share."""
    agent_ids: str = ""
    """The ids that a coding agent's own headers give its conversation."""
    cache_key: str = ""
    """The body's label for prompts that begin alike. Many conversations may share one."""


NO_ROUTING = Routing()

EditReports = Sequence[Mapping[str, Any]]
"""What each edit cleared from a chat, in the dialect's own JSON."""

TokenCounter = Callable[[Chat], Awaitable[int]]


class Edited(NamedTuple):
    """A chat that has been shortened as its request asked."""

    chat: Chat
    reports: EditReports


@dataclass(frozen=True, slots=True)
class Request:
    """A request to generate text, in the one form that every dialect translates into."""

    prompts: Sequence[Chat] | Sequence[str] | Sequence[list[int]]
    """Chats, texts or lists of token ids. A backend gets chats one at a time."""
    params: GenerationParams
    stream: bool = False
    response_format: JsonFormat | None = None
    default_max_tokens: int | None = None
    adapter: str | None = None
    running_usage: bool = False
    """The caller wants usage in every chunk."""
    routing: Routing = NO_ROUTING
    hides_reasoning: bool = False
    batch_size: int = 1
    """The number of chats that the caller sent at once. They share one request's limits."""

    @property
    def cache_salt(self) -> str:
        """The salt for its cached work: the caller's own salt, combined with its scope."""
        return scoped_salt(self.routing.cache_scope, self.params.cache_salt)

    @property
    def has_schemas(self) -> bool:
        first = self.prompts[0]
        has_tools = isinstance(first, Chat) and first.tools
        return bool(self.response_format or self.params.structured_outputs or has_tools)

    @property
    def sequences(self) -> int:
        """The most engine sequences that the request occupies at once."""
        params = self.params
        return len(self.prompts) * max(params.n, params.best_of or 1, params.beam_width)


@dataclass(frozen=True, slots=True)
class Pairs:
    """Texts to score: one query against each document, or a query for each."""

    queries: Sequence[str]
    documents: Sequence[str]
    truncate_to: int | None = None
    query_tokens: int | None = None
    document_tokens: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Variables for a reranker's template."""


@dataclass(frozen=True, slots=True)
class Speech:
    """A recording to transcribe or translate."""

    file: bytes
    task: Literal["transcribe", "translate"]
    language: str | None
    earlier_text: str
    params: GenerationParams
    """How each window of the recording is decoded."""
    is_timed: bool
    """Whether the text must come in segments, each with its start and end time."""


class Segment(NamedTuple):
    """A timed piece of text, with OpenAI's fields. `seek` is its window's start, in 1/100 s."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(slots=True)
class Transcript:
    """The text of a recording."""

    segments: list[Segment]
    language: str = ""
    duration: float = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    is_cut: bool = False
    """Whether the text of any window reached its limit of tokens."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()
