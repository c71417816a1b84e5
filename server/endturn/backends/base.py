"""A backend runs requests on one model. It is a `Backend`, and has the protocol of its task."""

from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from endturn.backends.explanation import Explanation
from endturn.core.conversation import Chat
from endturn.core.heap import HEAP
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.core.reply import Reply
from endturn.core.request import Pairs, Request, Speech, Task, Transcript
from endturn.engines.base import Supervised
from endturn.model.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class PoolingOptions:
    """The settings that requests for embeddings and for scores share."""

    prompt_name: str | None = None
    """With None the checkpoint's default prompt applies, and with "" no prompt does."""
    input_type: str | None = None
    add_special_tokens: bool | None = None
    """With None a text gets them, and a chat does not."""
    use_activation: bool | None = None
    cache_salt: str = ""
    truncation_side: str = "right"
    pads: bool = False
    """Whether each input is filled up to the context's length with pad tokens."""
    priority: int = 0


class Backend:
    """What the server knows of any model, whatever its task."""

    task: Task = "generate"
    engine: Supervised
    checkpoint: Checkpoint | None = None
    context_length: int | None = None
    max_sequences = 16
    """The most sequences that the engine runs at once. For an upstream this is a guess."""
    supported: Set[str] = frozenset()
    """The parameters that take effect."""
    defaults = GenerationParams()
    adapters: tuple[str, ...] = ()
    takes_routing = False
    """Whether the engine acts on a request's session id and data-parallel rank."""
    born_at = 0.0
    """When the model began to load, by `time.monotonic`."""

    def default_of(self, name: str) -> Any:
        """Return the value of a parameter that a request leaves unset, or None if it is unknown."""
        return self.defaults.model_dump(mode="json", include={name})[name]

    async def aclose(self) -> None:
        """Give back all that the model took, even if its engine has failed or is frozen."""
        await self.engine.aclose()
        HEAP.collect_soon(self.born_at)


class Generates(Protocol):
    async def start(self, request: Request, objections: Objections, *, heavy: bool) -> Reply:
        """Start the reply, or raise a refusal. A `heavy` request is prepared off the event loop."""

    async def explain(self, request: Request, objections: Objections) -> Explanation:
        """Return what `start` would do with a chat, or raise the same refusal."""


class Embeds(Protocol):
    async def embed(
        self,
        inputs: Sequence[str] | Sequence[list[int]] | Sequence[Chat],
        truncate_to: int | None,
        dimensions: int | None,
        objections: Objections,
        options: PoolingOptions,
    ) -> tuple[list[list[float]], int]:
        """Return a vector for each input, and the number of tokens read."""


class Scores(Protocol):
    async def score(
        self, pairs: Pairs, objections: Objections, options: PoolingOptions
    ) -> tuple[list[float], int]:
        """Return a score for each document, and the number of tokens read."""


class Transcribes(Protocol):
    async def transcribe(
        self,
        speech: Speech,
        objections: Objections,
        on_text: Callable[[str, Transcript], Awaitable[None]],
    ) -> Transcript:
        """Return the whole transcript, and give `on_text` each new piece and all so far."""


@runtime_checkable
class Tokenizes(Protocol):
    """A backend that offers its tokenizer. Remote and speech backends do not."""

    async def tokenize(
        self, source: Chat | str, add_special_tokens: bool | None, objections: Objections, salt: str
    ) -> list[int]: ...

    async def detokenize(self, ids: list[int]) -> str: ...
