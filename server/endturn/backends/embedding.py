"""Serve an embedding checkpoint."""

import asyncio
from collections.abc import Sequence

from endturn.backends.base import Backend
from endturn.conversation import Chat
from endturn.engines.base import EmbeddingEngine
from endturn.errors import RequestError
from endturn.generation.prepare.prompts import check_token_ids, too_long
from endturn.model.checkpoint import Checkpoint
from endturn.model.tokenizer.codec import Codec
from endturn.objections import Objections


class EmbeddingBackend(Backend):
    task = "embed"
    engine: EmbeddingEngine
    context_length: int

    def __init__(self, checkpoint: Checkpoint, engine: EmbeddingEngine) -> None:
        self.engine = engine
        self.checkpoint = checkpoint
        self.context_length = engine.capabilities.context_length
        self._vocab_size = checkpoint.vocab_size
        self._codec = Codec(checkpoint)

    async def embed(
        self, inputs: Sequence[str] | Sequence[list[int]], truncate_to: int | None
    ) -> tuple[list[list[float]], int]:
        keep = self.context_length if truncate_to == -1 else truncate_to
        batch = await asyncio.to_thread(lambda: [self._ids(source, keep) for source in inputs])
        return await self.engine.embed(batch), sum(map(len, batch))

    async def tokenize(
        self, source: Chat | str, add_special_tokens: bool | None, objections: Objections
    ) -> list[int]:
        if isinstance(source, Chat):
            raise RequestError("messages", "an embedding model takes a prompt, not a chat.")
        special = add_special_tokens is not False
        return await asyncio.to_thread(self._codec.encode_all, source, add_special_tokens=special)

    async def detokenize(self, ids: list[int]) -> str:
        check_token_ids("tokens", ids, self._vocab_size)
        return await asyncio.to_thread(self._codec.decode, ids)

    def _ids(self, source: str | list[int], keep: int | None) -> list[int]:
        if not source:
            raise RequestError("input", "an input is empty.")
        if isinstance(source, str):
            # One over the context is enough to tell that it does not fit.
            ids = self._codec.encode_head(source, keep or self.context_length + 1)
        else:
            ids = source[:keep]
        if len(ids) > self.context_length:
            raise too_long("input", len(ids), self.context_length)
        check_token_ids("input", ids, self._vocab_size)
        return ids
