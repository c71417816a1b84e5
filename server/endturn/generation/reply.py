"""A running request: the chunks of all its choices, and the means to stop them."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Protocol

from endturn.chunk import Chunk, Usage, join_chunks
from endturn.params import GenerationParams
from endturn.tasks import cancel_all

_NEUTRAL = GenerationParams()


class Closable(Protocol):
    async def aclose(self) -> None: ...


class Reply:
    def __init__(self, choices: int, params: GenerationParams = _NEUTRAL) -> None:
        self.params = params
        """As they apply, with the defaults filled in."""
        self.choices = choices
        self.usage = Usage()
        self._sources: list[AsyncGenerator[Chunk]] = []
        self._owned: list[Closable] = []

    def own(self, stream: Closable) -> None:
        """Close it with the reply, even if nothing has started to read it."""
        self._owned.append(stream)

    def add(self, source: AsyncGenerator[Chunk]) -> None:
        self._sources.append(source)
        self.own(source)

    def __aiter__(self) -> AsyncGenerator[Chunk]:
        if len(self._sources) == 1:  # Each layer around a stream costs a resume per token.
            return self._sources[0]
        self.own(merged := _merge(self._sources))
        return merged

    async def collect(self) -> list[Chunk]:
        """Each choice, whole."""
        chunks: list[list[Chunk]] = [[] for _ in range(self.choices)]
        async for chunk in self:
            chunks[chunk.index].append(chunk)
        return [join_chunks(choice) for choice in chunks if choice]

    async def aclose(self) -> None:
        while self._owned:
            await self._owned.pop().aclose()


async def _merge(sources: list[AsyncGenerator[Chunk]]) -> AsyncGenerator[Chunk]:
    # Bounded, so that behind a slow reader the engine's deltas grow instead of our queue.
    queue: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue(len(sources))

    async def pump(source: AsyncGenerator[Chunk]) -> None:
        try:
            async for chunk in source:
                await queue.put(chunk)
        except Exception as error:
            await queue.put(error)
        await queue.put(None)

    pumps = [asyncio.create_task(pump(source)) for source in sources]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        await cancel_all(pumps)
