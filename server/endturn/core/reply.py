"""A running request: the chunks of all its choices, and the means to stop them."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from endturn.core.chunk import Chunk, Usage, join_chunks
from endturn.core.concurrency import gather
from endturn.core.params import GenerationParams

Sink = Callable[[Chunk], None]
Filter = Callable[[Sink], Sink]
"""Returns a sink that sees or changes each chunk on its way to the given one."""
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
        self._filters: list[Filter] = [_without_reasoning] if hides_reasoning else []
        self._sources: list[Source] = []
        self._owned: list[Closable] = []

    def own(self, stream: Closable) -> None:
        """Close the stream when the reply closes, even if nothing has started to read it."""
        self._owned.append(stream)

    def add(self, source: Source) -> None:
        self._sources.append(source)

    def add_filter(self, filter: Filter) -> None:
        """Pass every chunk through the filter. The filter added last sees a chunk first."""
        self._filters.append(filter)

    def include(self, part: "Reply") -> None:
        """Take over another reply, whose choices are numbered on from this one's."""
        first_index = self.choices
        self.choices += part.choices
        self.own(part)

        async def run(sink: Sink) -> None:
            try:
                await part.run(lambda chunk: sink(replace(chunk, index=first_index + chunk.index)))
            finally:
                self.usage.add(part.usage)

        self.add(run)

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
        for filter in self._filters:
            sink = filter(sink)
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


def beginning_with(text: str, sink: Sink) -> Sink:
    """Put the text before that of each choice."""
    begun: set[int] = set()

    def forward(chunk: Chunk) -> None:
        if chunk.index not in begun:
            begun.add(chunk.index)
            chunk.text = text + chunk.text
        sink(chunk)

    return forward


def _without_reasoning(sink: Sink) -> Sink:
    """Leave out the reasoning, and the tokens from which it could be read."""
    return lambda chunk: sink(
        replace(chunk, reasoning="", signed_thoughts=None, token_ids=[], logprobs=None)
    )
