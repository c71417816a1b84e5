"""The interface between the server and an engine: one sequence in, token deltas out."""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from endturn.core.errors import RequestError
from endturn.core.params import GenerationParams
from endturn.core.request import NO_ROUTING, Routing
from endturn.engines.media import NO_MEDIA, DecodedMedia, MediaSupport
from endturn.grammar.constraint import Grammar

Finish = Literal["stop", "length", "repetition"]
FAIL_SIGNAL = signal.SIGUSR1
"""The engine's supervisor sends this to a front end that cannot see a failure for itself."""
HURRY_SIGNAL = signal.SIGUSR2
"""The supervisor sends this to a front end that must stop waiting for its open requests."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
"""The front end drains at these signals. Its other processes may get them too, and must go on."""


class Conflict(NamedTuple):
    """Parameters that an engine supports, but not together or not with these values."""

    names: tuple[str, ...]
    reason: str
    nearest: Mapping[str, Any] = {}
    """The values to use if the request is served anyway, where those are not the neutral ones."""


def no_conflict(params: GenerationParams) -> None:
    return None


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What one running engine can do. Two instances of a class may differ."""

    params: frozenset[str]
    """The parameters that the engine applies itself."""
    context_length: int
    media: MediaSupport = NO_MEDIA
    adapters: tuple[str, ...] = ()
    conflict_in: Callable[[GenerationParams], Conflict | None] = no_conflict
    reasoning_ending: str = ""
    """The operator's text that ends reasoning at its budget: a last sentence and the marker."""
    max_sequences: int = 16
    """The most sequences that the engine runs at once. More wait in its queue."""
    is_matryoshka: bool = False
    """Whether the operator told the engine that vectors can be truncated."""
    takes_routing: bool = False
    """Whether the engine acts on a request's session id and data-parallel rank."""
    choose_rank: Callable[["EngineRequest", bool], int] | None = None
    """Picks one of several ranks for a prompt, given whether it is a chat with no answer yet."""


class ReasoningSpan(NamedTuple):
    """The budget of a sequence's reasoning, in tokens."""

    budget: int
    is_open: bool
    """Whether the prompt ends inside the reasoning."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One validated sequence for an engine. Its own fields override their sources in `params`."""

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
    scored_ids: tuple[int, ...] = ()
    """The tokens to score beside each new one, in place of the likeliest."""
    prompt_logprobs: int | None = None
    media: Any = None
    """What this engine's `attach_media` returned."""
    adapter: str | None = None
    routing: Routing = NO_ROUTING
    reasoning: ReasoningSpan | None = None
    """The engine may end the reasoning at its budget. If it does not, the server will."""


class Score(NamedTuple):
    """The raw model's logprob and rank of one token, and its alternatives.

    Those are the likeliest tokens, best first, or the request's `scored_ids`.
    """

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

    def first(self, count: int) -> "Delta":
        """Return an unfinished delta with only the first `count` tokens."""
        scores = self.scores and self.scores[:count]
        return replace(self, token_ids=self.token_ids[:count], scores=scores, finish=None)


Listener = Callable[[Delta | Exception], None]


class DeltaStream(Protocol):
    """The output of one sequence. Engines implement it with a `Mailbox`."""

    def listen(self, listener: Listener) -> None:
        """Push every further delta or error to the listener."""

    async def next(self) -> Delta:
        """Wait for more tokens, in place of `listen`. Do not call it after the last delta."""

    async def aclose(self) -> None:
        """Free the sequence's place in the engine. Safe at any point, and more than once."""


class Supervised(Protocol):
    """What the server needs of any engine, to supervise it."""

    name: str

    def check_health(self) -> None:
        """Raise `UnavailableError` if the engine has died."""

    def progress(self) -> int | None:
        """Return None while idle, and otherwise a number that changes as the work advances."""

    async def aclose(self) -> None: ...


class Engine(Supervised, Protocol):
    """An engine that generates text."""

    capabilities: Capabilities

    async def start(self, sequence: EngineRequest) -> DeltaStream:
        """Admit a sequence, raising any refusal now rather than from the stream."""

    async def attach_media(
        self, ids: list[int], media: DecodedMedia, processor_kwargs: Mapping[str, Any], /
    ) -> tuple[list[int], Any]:
        """Expand the prompt's placeholders, and return it with an `EngineRequest`'s `media`."""


@runtime_checkable
class TransfersCache(Protocol):
    """An engine that can take over a prompt's KV cache from another server."""

    async def release_transfer(self, transfer_params: dict[str, Any], routing: Routing) -> None:
        """Tell the other server that a refused request will not fetch its cache."""


@runtime_checkable
class LoadsAdapters(Protocol):
    """An engine whose LoRA adapters can change while it runs."""

    async def load_adapter(self, name: str, folder: Path) -> None:
        """Load an adapter, or replace the one of that name. A `RequestError` changes nothing."""

    def unload_adapter(self, name: str) -> None:
        """Remove an adapter. Sequences that have begun on it run to their end."""


@runtime_checkable
class Sleeps(Protocol):
    """An engine that can give its accelerator's memory back and keep its processes."""

    can_sleep: bool
    """Whether the operator has enabled sleep. Without it, call neither method."""

    async def sleep(self) -> None:
        """Move the weights off the accelerator and drop the KV cache. The engine must be idle."""

    async def wake(self) -> None:
        """Undo `sleep`. If either method raises `SetupError`, close the engine."""


class Encoded(NamedTuple):
    """One tokenized input of an embedder or a cross-encoder."""

    ids: list[int]
    types: list[int] | None = None
    """The token type ids, for a model that is told which of two texts each token is from."""
    unpooled: int = 0
    """The number of tokens at the start that the model reads and the pooling leaves out."""
    normalize: bool | None = None
    """Whether an embedder's vector is normalised. With None, the checkpoint decides."""
    cache_salt: str = ""
    priority: int = 0


class PoolingEngine(Supervised, Protocol):
    capabilities: Capabilities

    async def pool(self, inputs: list[Encoded]) -> list[list[float]]:
        """Return an embedder's finished vectors, or a cross-encoder's raw logits."""


@dataclass(frozen=True, slots=True)
class Clip:
    """One window of sound, and how to decode its words."""

    samples: NDArray[np.float32]
    sequence: EngineRequest


class SpeechEngine(Supervised, Protocol):
    capabilities: Capabilities

    async def transcribe(self, clip: Clip) -> list[tuple[int, Score]]:
        """Return each token with its score, the stop token included."""


def dead_end() -> RequestError:
    """Return the error for a sequence that has no allowed token left."""
    return RequestError(
        None,
        "The constraint and the banned tokens together left no token to choose. Relax one of them.",
        code="no_legal_token",
    )
