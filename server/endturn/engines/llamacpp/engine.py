"""The `Engine` protocol over a private llama-server."""

import asyncio
from functools import partial
from typing import Any, Self

from endturn.core.errors import RequestError
from endturn.core.queue_time import QueueWait
from endturn.engines.base import Capabilities, EngineRequest
from endturn.engines.llamacpp.command import LlamaCppSettings, command_line
from endturn.engines.llamacpp.process import LlamaServer
from endturn.engines.llamacpp.run import SequenceRun
from endturn.engines.llamacpp.sampling import conflict_in
from endturn.engines.llamacpp.slots import Slots
from endturn.engines.llamacpp.token_filter import TokenFilter
from endturn.engines.mailbox import Mailbox
from endturn.engines.media import DecodedMedia
from endturn.grammar.compiler import GrammarCompiler
from endturn.model.checkpoint import Checkpoint
from endturn.model.gguf import Gguf

PARAMS = frozenset(
    {
        *("temperature", "min_p", "top_k", "top_p", "seed", "min_tokens"),
        *("top_p_decay", "top_p_min", "top_p_reset_ids"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty", "no_repeat_ngram_size"),
        *("logit_bias", "embedding_bias", "bad", "bad_token_ids", "allowed_token_ids"),
        *("structured_outputs", "logprobs", "top_logprobs", "repetition_detection"),
    }
)


class LlamaCppEngine:
    """Runs each sequence in a slot of llama-server, and checks the tokens that it samples."""

    name = "llamacpp"

    def __init__(
        self,
        server: LlamaServer,
        checkpoint: Checkpoint,
        settings: LlamaCppSettings,
        context_length: int,
    ) -> None:
        self.capabilities = Capabilities(
            PARAMS, context_length, conflict_in=conflict_in, max_sequences=settings.slots
        )
        self._server = server
        self._checkpoint = checkpoint
        self._grammars = GrammarCompiler(checkpoint)
        self._slots = Slots(settings.slots, separates_caches=settings.separates_caches)
        self._running = 0

    @classmethod
    async def launch(cls, checkpoint: Checkpoint, model: Gguf, settings: LlamaCppSettings) -> Self:
        server = await LlamaServer.start(partial(command_line, model, settings))
        try:
            # llama-server rounds a slot's length up, and caps it at the model's trained context.
            length = min(settings.context_length, await server.slot_length())
        except BaseException:
            await server.aclose()
            raise
        return cls(server, checkpoint, settings, length)

    async def start(self, sequence: EngineRequest) -> "_Stream":
        matcher = await self._grammars.matcher(sequence.grammar, sequence.stop_ids)
        self.check_health()
        token_filter = TokenFilter(sequence, matcher, self._checkpoint.vocab_size)
        stream = _Stream()
        # Generation has its own task, so that a slow reader holds no slot.
        stream.task = asyncio.create_task(self._generate(sequence, token_filter, stream))
        return stream

    async def attach_media(
        self, ids: list[int], media: DecodedMedia, _: object
    ) -> tuple[list[int], Any]:
        raise RequestError("messages", "the llamacpp engine takes only text.")

    def check_health(self) -> None:
        self._server.check_health()

    def progress(self) -> int | None:
        return self._server.events if self._running else None

    async def aclose(self) -> None:
        await self._server.aclose()

    async def _generate(
        self, sequence: EngineRequest, token_filter: TokenFilter, stream: Mailbox
    ) -> None:
        wait = QueueWait()
        try:
            async with self._slots.hold(sequence) as slot:
                wait.end()
                self.check_health()
                self._running += 1
                try:
                    await SequenceRun(self._server, slot, sequence, token_filter, stream).generate()
                finally:
                    self._running -= 1
        except Exception as error:
            stream.put(error)
        finally:
            wait.end()


class _Stream(Mailbox):
    task: asyncio.Task[None]

    async def aclose(self) -> None:
        self.task.cancel()
        await super().aclose()
