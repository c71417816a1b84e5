"""Serve an embedding checkpoint."""

import asyncio
from collections.abc import Sequence

import numpy as np

from endturn.backends.tasks.pooling import PoolingBackend
from endturn.engines.base import Encoded, PoolingEngine
from endturn.model.checkpoint import Checkpoint
from endturn.model.tasks.embedding import Embedder
from endturn.model.tokenizer.frame import Frame
from endturn.objections import Objections
from endturn.request import Pairs
from endturn.tasks import in_thread, stop_if_abandoned


class EmbeddingBackend(PoolingBackend):
    def __init__(
        self, checkpoint: Checkpoint, engine: PoolingEngine, truncate: int | None, matryoshka: bool
    ) -> None:
        super().__init__(checkpoint, engine, truncate)
        assert isinstance(checkpoint.head, Embedder)
        self._embedder = checkpoint.head
        self._can_shorten = (
            matryoshka or checkpoint.head.is_matryoshka or engine.capabilities.is_matryoshka
        )
        self._frame = Frame(self._codec.tokenizer, texts=1)

    async def embed(
        self,
        inputs: Sequence[str] | Sequence[list[int]],
        truncate_to: int | None,
        dimensions: int | None,
        objections: Objections,
    ) -> tuple[list[list[float]], int]:
        keep = self._kept_length(truncate_to)
        batch = await in_thread(lambda: [self._encode("input", each, keep) for each in inputs])
        vectors = await self.engine.pool(batch)
        if dimensions and dimensions != len(vectors[0]):
            if reason := self._why_not(dimensions, len(vectors[0])):
                objections.unsupported("dimensions", reason)
            else:
                vectors = await asyncio.to_thread(self._shorten, vectors, dimensions)
        return vectors, sum(len(each.ids) for each in batch)

    async def score(self, pairs: Pairs, objections: Objections) -> tuple[list[float], int]:
        """The cosine of the two vectors, as vLLM scores with an embedder."""
        for name in pairs.variables:
            objections.unsupported(name, "an embedding model has no template to put it in.")
        keep = self._kept_length(pairs.truncate_to)
        texts = [
            *(("query", text, pairs.query_tokens) for text in pairs.queries),
            *(("documents", text, pairs.document_tokens) for text in pairs.documents),
        ]
        batch = await in_thread(lambda: [self._encode(p, t, keep, most) for p, t, most in texts])
        vectors = await asyncio.to_thread(_unit, await self.engine.pool(batch))
        queries, documents = np.split(vectors, [len(pairs.queries)])
        return (queries * documents).sum(axis=1).tolist(), sum(len(each.ids) for each in batch)

    def _encode(
        self, param: str, source: str | list[int], keep: int, most: int | None = None
    ) -> Encoded:
        stop_if_abandoned()
        if isinstance(source, str):
            head = self._codec.encode_head(source, keep)[:most]
            ids = self._frame.around(head[: max(keep - self._frame.size, 1)])[0] if source else []
        else:
            ids = source[:keep]
        self._check(param, ids)
        return Encoded(ids)

    def _why_not(self, dimensions: int, whole: int) -> str | None:
        if dimensions > whole:
            return f"this model's vectors have {whole}."
        if not self._can_shorten:
            return (
                f"this model's vectors have {whole}, and it does not say that they can be cut. "
                "If it is a Matryoshka model, start the server with --matryoshka."
            )
        if (sizes := self._embedder.sizes) and dimensions not in sizes:
            return f"this model was trained for {', '.join(map(str, sizes))}."
        return None

    def _shorten(self, vectors: list[list[float]], dimensions: int) -> list[list[float]]:
        cut = [vector[:dimensions] for vector in vectors]
        return _unit(cut).tolist() if self._embedder.normalize else cut


def _unit(vectors: list[list[float]]) -> np.ndarray:
    rows = np.array(vectors)
    unit: np.ndarray = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
    return unit
