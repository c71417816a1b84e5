"""Let a backend ask for a request's tokens once it has counted them, before the engine has them."""

from contextvars import ContextVar
from typing import Protocol

TOKENS_PER_AUDIO_SECOND = 100
"""What a second of a recording counts for. As in vLLM, each frame of its spectrogram is a token."""
BYTES_PER_TOKEN = 4
"""For an estimate of a text that no tokenizer here reads."""


class Meter(Protocol):
    """Holds one request to its key's rate. Each method may raise a `RequestError`."""

    async def admit(
        self, prompt_tokens: int, answers: int = 0, max_tokens: int | None = None
    ) -> None:
        """Take the tokens of a prompt, and set some aside for each of its answers."""

    async def admit_estimate(
        self, prompt_bytes: int, answers: int = 0, max_tokens: int | None = None
    ) -> None:
        """Do the same for a prompt whose tokens are known only once it has been run."""

    def count(self, prompt_tokens: int) -> None:
        """Count a part of a prompt that has been admitted on an estimate."""


current_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
"""The meter of the current request, if its key has a rate."""
