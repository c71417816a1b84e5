"""What the API and the Python interface run on. Each kind serves one task."""

from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from endturn.backends.explanation import Explanation
from endturn.core.conversation import Chat
from endturn.core.errors import RequestError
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
    add_special_tokens: bool = True
    use_activation: bool | None = None
    cache_salt: str = ""


DEFAULT_POOLING = PoolingOptions()


class Backend:
    """`Models.resolve` hands out a backend only for its own task, so it has only those methods."""

    task: Task = "generate"
    engine: Supervised
    checkpoint: Checkpoint | None = None
    context_length: int | None = None
    max_sequences = 16
    """That it runs at once, if it can tell."""
    supported: Set[str] = frozenset()
    """The parameters that take effect."""
    defaults = GenerationParams()
    adapters: tuple[str, ...] = ()

    def default_of(self, name: str) -> Any:
        """What applies when a request leaves the parameter unset, or None if that is unknown."""
        return self.defaults.model_dump(mode="json", include={name})[name]

    async def start(self, request: Request, objections: Objections, *, heavy: bool) -> Reply:
        """Raises every refusal now. A `heavy` request is prepared off the event loop."""
        raise NotImplementedError

    async def explain(self, request: Request, objections: Objections) -> Explanation:
        """What `start` would do with a chat. It raises the same refusals."""
        raise NotImplementedError

    async def embed(
        self,
        inputs: Sequence[str] | Sequence[list[int]],
        truncate_to: int | None,
        dimensions: int | None,
        objections: Objections,
        options: PoolingOptions = DEFAULT_POOLING,
    ) -> tuple[list[list[float]], int]:
        """A vector for each input, and the number of tokens read."""
        raise NotImplementedError

    async def score(
        self, pairs: Pairs, objections: Objections, options: PoolingOptions = DEFAULT_POOLING
    ) -> tuple[list[float], int]:
        """A score for each document, and the number of tokens read."""
        raise NotImplementedError

    async def transcribe(
        self, speech: Speech, on_text: Callable[[str], Awaitable[None]]
    ) -> Transcript:
        """`on_text` gets the text of each stretch as soon as it is known."""
        raise NotImplementedError

    async def tokenize(
        self,
        source: Chat | str,
        add_special_tokens: bool | None,
        objections: Objections,
        salt: str = "",
    ) -> list[int]:
        raise self._no_tokenizer()

    async def detokenize(self, ids: list[int]) -> str:
        raise self._no_tokenizer()

    async def aclose(self) -> None:
        await self.engine.aclose()

    def _no_tokenizer(self) -> RequestError:
        reason = f"This model has no tokenizer here, on the {self.engine.name} engine."
        return RequestError(None, reason, code="unsupported_route")
