"""The seam between the server and an engine: one sequence in, token deltas out."""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from endturn.core.errors import RequestError
from endturn.core.params import GenerationParams
from endturn.core.request import NO_ROUTING, Routing
from endturn.grammar.constraint import Grammar

Finish = Literal["stop", "length", "repetition"]
FAIL_SIGNAL = signal.SIGUSR1
"""From an engine's supervisor, to a front end that cannot see the failure for itself."""
HURRY_SIGNAL = signal.SIGUSR2
"""From the same supervisor, to a front end that must stop waiting for its open requests."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
"""These make the server drain. They may reach all its processes, and the others must go on."""


class Conflict(NamedTuple):
    """Parameters that an engine supports, but not together or not with these values."""

    names: tuple[str, ...]
    reason: str
    nearest: Mapping[str, Any] = {}
    """What to go on with, where that is not the neutral value."""


def no_conflict(params: GenerationParams) -> None:
    return None


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What one running engine can do. Two instances of a class may differ."""

    params: frozenset[str]
    context_length: int
    images: bool = False
    adapters: tuple[str, ...] = ()
    conflict_in: Callable[[GenerationParams], Conflict | None] = no_conflict
    why_no_images: str | None = None
    """For the caller, where the operator could put it right."""
    reasoning_ending: str = ""
    """What the operator wants a thought to be cut with, such as a last sentence and the marker."""
    max_sequences: int = 16
    """That it runs at once. More wait in its queue."""
    is_matryoshka: bool = False
    """By the operator's word to the engine, where the checkpoint does not say so."""
    image_placeholder: Callable[[int], str] | None = None
    """The text that stands for a prompt's nth image, from 1. Some models need none, and give ""."""
    interleaves_images: bool = False
    """The operator wants each placeholder left where its image was sent."""
    takes_routing: bool = False
    """Whether the engine acts on a request's session id and data-parallel rank."""


class ReasoningSpan(NamedTuple):
    budget: int
    is_open: bool
    """The prompt has opened it."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """A validated piece of work. Its own fields take precedence over their sources in `params`."""

    prompt_ids: list[int]
    params: GenerationParams
    max_tokens: int
    stop_ids: frozenset[int]
    seed: int | None = None
    bias: Mapping[int, float] = field(default_factory=dict)
    """Every bias summed, and -inf for each banned token."""
    banned_runs: tuple[tuple[int, ...], ...] = ()
    """Banned words of several tokens."""
    grammar: Grammar | None = None
    logprobs: int | None = None
    """How many alternatives to score beside each token, if tokens are scored at all."""
    prompt_logprobs: int | None = None
    media: Any = None
    """What this engine's `attach_images` returned."""
    adapter: str | None = None
    routing: Routing = NO_ROUTING
    thought: ReasoningSpan | None = None
    """An engine may close it at its budget. If it does not, the server will."""


class Score(NamedTuple):
    """How the raw model rated one token, and its likeliest alternatives from the best down."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Delta:
    """The tokens produced since the last delta. After a "stop", the last one is the stop id."""

    token_ids: list[int]
    finish: Finish | None = None
    scores: list[Score] | None = None
    prompt_scores: list[Score] | None = None
    """In the first delta only, for each prompt token but the first."""
    cached_tokens: int = 0
    transfer_params: dict[str, Any] | None = None
    """In the last delta only: `kv_transfer_params` and the like, for the next server."""


Listener = Callable[[Delta | Exception], None]


class DeltaStream(Protocol):
    """Engines implement it with a `Mailbox`."""

    def listen(self, listener: Listener) -> None:
        """Have every output pushed from now on."""

    async def next(self) -> Delta:
        """Or wait for more tokens. Not to be called again after a delta with `finish`."""

    async def aclose(self) -> None:
        """Free the sequence's place in the engine. Safe at any point, and more than once."""


class Supervised(Protocol):
    """What the server needs of any engine, to supervise it."""

    name: str

    def check_health(self) -> None:
        """Raise `UnavailableError` if the engine has died."""

    def progress(self) -> int | None:
        """None while idle. With work in hand, a number that changes whenever the work advances."""

    async def aclose(self) -> None: ...


class Engine(Supervised, Protocol):
    capabilities: Capabilities

    async def start(self, sequence: EngineRequest) -> DeltaStream:
        """Admit a sequence, raising any refusal now rather than from the stream."""

    async def attach_images(
        self, ids: list[int], images: list[Image], processor_kwargs: Mapping[str, Any], /
    ) -> tuple[list[int], Any]:
        """The prompt with its placeholders expanded, and its `media`. Needs `images`."""


@runtime_checkable
class TransfersCache(Protocol):
    """An engine that can take over a prompt's KV cache from another server."""

    async def release_transfer(self, transfer_params: dict[str, Any], routing: Routing) -> None:
        """Tell that server that a refused request will not fetch it."""


@runtime_checkable
class LoadsAdapters(Protocol):
    """An engine whose LoRA adapters can change while it runs."""

    async def load_adapter(self, name: str, folder: Path) -> None:
        """Or replace the one of that name. After a `RequestError`, nothing has changed."""

    def unload_adapter(self, name: str) -> None:
        """Sequences that have begun on it run to their end."""


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int] | None = None
    """For a model that is told which of two texts each token is from."""
    unpooled: int = 0
    """The number of tokens at the start that the model reads and the pooling leaves out."""
    normalize: bool | None = None
    """Whether an embedder's vector is normalised. With None, the checkpoint decides."""
    cache_salt: str = ""


class PoolingEngine(Supervised, Protocol):
    capabilities: Capabilities

    async def pool(self, inputs: list[Encoded]) -> list[list[float]]:
        """An embedder's finished vectors, or a cross-encoder's raw logits."""


@dataclass(frozen=True, slots=True)
class Clip:
    """One window of sound, and how to decode its words."""

    samples: NDArray[np.float32]
    prompt_ids: list[int]
    max_tokens: int
    stop_id: int
    banned: frozenset[int] = frozenset()
    temperature: float = 0
    seed: int | None = None
    alternatives: int = 0


class SpeechEngine(Supervised, Protocol):
    capabilities: Capabilities

    async def transcribe(self, clip: Clip) -> list[tuple[int, Score]]:
        """Each token with its score, the stop token included."""


def dead_end() -> RequestError:
    return RequestError(
        None,
        "The constraint and the banned tokens together left no token to choose. Relax one of them.",
        code="no_legal_token",
    )
