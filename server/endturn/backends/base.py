"""What the API and the Python interface run on. Each kind refuses what it cannot serve."""

from collections.abc import Sequence, Set
from typing import Any

from endturn.conversation import Chat
from endturn.engines.base import Supervised
from endturn.errors import RequestError
from endturn.model.checkpoint import Checkpoint
from endturn.objections import Objections
from endturn.params import GenerationParams
from endturn.reply import Reply
from endturn.request import Request, TokenCounter


class Backend:
    engine: Supervised
    checkpoint: Checkpoint | None = None
    context_length: int | None = None
    supported: Set[str] = frozenset()
    """The parameters that take effect."""
    defaults = GenerationParams()
    adapters: tuple[str, ...] = ()

    @property
    def token_counter(self) -> TokenCounter | None:
        """The length of a chat's prompt, where that can be known before it is sent."""
        return None

    def default_of(self, name: str) -> Any:
        """What applies when a request leaves the parameter unset, or None if that is unknown."""
        return getattr(self.defaults, name)

    async def start(self, request: Request, objections: Objections, *, heavy: bool) -> Reply:
        """Raises every refusal now. A `heavy` request is prepared off the event loop."""
        raise _cannot("This model makes embeddings and cannot generate text. Use /v1/embeddings.")

    async def embed(
        self, inputs: Sequence[str] | Sequence[list[int]], truncate_to: int | None
    ) -> tuple[list[list[float]], int]:
        """A vector for each input, and the number of tokens read."""
        raise _cannot("This model generates text and cannot make embeddings.")

    async def tokenize(
        self, source: Chat | str, add_special_tokens: bool | None, objections: Objections
    ) -> list[int]:
        raise self._no_tokenizer()

    async def detokenize(self, ids: list[int]) -> str:
        raise self._no_tokenizer()

    async def aclose(self) -> None:
        await self.engine.aclose()

    def _no_tokenizer(self) -> RequestError:
        return _cannot(f"The {self.engine.name} engine has no tokenizer here.")


def _cannot(reason: str) -> RequestError:
    return RequestError(None, reason, code="unsupported_route")
