"""A running request: the chunks of all its choices, and the means to stop them."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from endturn.core.chunk import Chunk, Usage, join_chunks
from endturn.core.concurrency import gather
from endturn.core.params import GenerationParams

Sink = Callable[[Chunk], None]
Source = Callable[[Sink], Coroutine[Any, Any, None]]


class Closable(Protocol):
    async def aclose(self) -> None: ...


class Reply:
    """The running choices of one request.

    Chunks are pushed to a sink, because pulling them would wake a task for each token.
    """

    def __init__(
        self, choices: int, params: GenerationParams, *, hides_reasoning: bool = False
    ) -> None:
        self.choices = choices
        self.params = params
        """The parameters in effect, with the defaults filled in."""
        self.usage = Usage()
        self.applied_edits: Sequence[Mapping[str, Any]] | None = None
        """What was cleared from the conversation, if the request asked for edits."""
        self.opening: asyncio.Task[Any] | None = None
        """On a remote engine, the task that waits for the upstream to accept or refuse."""
        self._hides_reasoning = hides_reasoning
        self._sources: list[Source] = []
        self._owned: list[Closable] = []

    def own(self, stream: Closable) -> None:
        """Close the stream when the reply closes, even if nothing has started to read it."""
        self._owned.append(stream)

    def add(self, source: Source) -> None:
        self._sources.append(source)

    async def opens_within(self, seconds: float | None) -> bool:
        """Wait for the upstream to accept the request, and return whether it did in time.

        This raises a refusal that comes in that time. `run` raises a later one.
        """
        if self.opening is None:
            return True
        done, _ = await asyncio.wait([self.opening], timeout=seconds)
        if done:
            self.opening.result()
        return bool(done)

    async def run(self, sink: Sink) -> None:
        """Push every chunk to the sink, and return once every choice has finished."""
        if self._hides_reasoning:
            sink = _without_reasoning(sink)
        sources, self._sources = self._sources, []
        if len(sources) == 1:
            await sources[0](sink)
        else:
            await gather(source(sink) for source in sources)

    async def collect(self, observer: Sink | None = None) -> list[Chunk]:
        """Run the reply, and return each choice as one chunk. `observer` sees each piece."""
        pieces: list[list[Chunk]] = [[] for _ in range(self.choices)]

        def keep(chunk: Chunk) -> None:
            pieces[chunk.index].append(chunk)
            if observer:
                observer(chunk)

        await self.run(keep)
        return [join_chunks(chunks) for chunks in pieces if chunks]

    async def aclose(self) -> None:
        while self._owned:
            await self._owned.pop().aclose()


def _without_reasoning(sink: Sink) -> Sink:
    """Leave out the reasoning, and the tokens from which it could be read."""
    return lambda chunk: sink(
        replace(chunk, reasoning="", signed_thoughts=None, token_ids=[], logprobs=None)
    )
