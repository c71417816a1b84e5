"""Start all the sequences of one prompt on one rank, and count the prompt tokens they compute."""

from dataclasses import replace

from endturn.core.chunk import Usage
from endturn.core.conversation import Chat
from endturn.engines.base import Delta, DeltaStream, Engine, EngineRequest, Listener


class Dispatcher:
    """Wraps the engine for one prompt. Its choices, beams and continuations all start here."""

    def __init__(self, engine: Engine, chat: Chat | None, usage: Usage) -> None:
        self._engine = engine
        self._chat = chat
        self._usage = usage
        self._rank: int | None = None

    async def start(self, sequence: EngineRequest) -> DeltaStream:
        if choose_rank := self._engine.capabilities.choose_rank:
            # Nothing is awaited between the choice and the start, so the next choice sees the load.
            if self._rank is None:
                self._rank = choose_rank(sequence, _is_opening(self._chat))
            routing = sequence.routing._replace(data_parallel_rank=self._rank)
            sequence = replace(sequence, routing=routing)
        stream = await self._engine.start(sequence)
        if self._usage.rank is None:
            self._usage.rank = self._rank
        return _CountedStream(stream, len(sequence.prompt_ids), self._usage)


def _is_opening(chat: Chat | None) -> bool:
    return chat is not None and all(message.role != "assistant" for message in chat.messages)


class _CountedStream:
    """Counts a sequence's computed prompt tokens at its first delta. Later deltas bypass it."""

    def __init__(self, stream: DeltaStream, prompt_tokens: int, usage: Usage) -> None:
        self._stream = stream
        self._uncounted = prompt_tokens
        self._usage = usage

    def listen(self, listener: Listener) -> None:
        def first(output: Delta | Exception) -> None:
            self._count(output)
            self._stream.listen(listener)
            listener(output)

        self._stream.listen(first)

    async def next(self) -> Delta:
        self._count(delta := await self._stream.next())
        return delta

    async def aclose(self) -> None:
        await self._stream.aclose()

    def _count(self, output: Delta | Exception) -> None:
        if self._uncounted and isinstance(output, Delta):
            self._usage.computed_tokens += max(self._uncounted - output.cached_tokens, 0)
            self._uncounted = 0
