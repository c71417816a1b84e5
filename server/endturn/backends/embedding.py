"""Serve an embedding checkpoint."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from endturn.backends.base import Embeds, PoolingOptions, Scores
from endturn.backends.pooling import PoolingBackend, choose_prompt, search_prompts, truncate
from endturn.core.concurrency import in_thread, stop_if_abandoned
from endturn.core.conversation import Chat
from endturn.core.objections import Objections
from endturn.core.request import Pairs
from endturn.engines.base import Encoded, PoolingEngine
from endturn.model.checkpoint import Checkpoint
from endturn.model.heads import Embedder


class EmbeddingBackend(PoolingBackend, Embeds, Scores):
    """Makes embeddings, and scores pairs of texts by the cosine of theirs."""

    def __init__(
        self, checkpoint: Checkpoint, engine: PoolingEngine, truncate: int | None, matryoshka: bool
    ) -> None:
        super().__init__(checkpoint, engine, truncate)
        assert isinstance(checkpoint.head, Embedder)
        self._embedder = checkpoint.head
        self._can_shorten = (
            matryoshka or checkpoint.head.is_matryoshka or engine.capabilities.is_matryoshka
        )

    async def embed(
        self,
        inputs: Sequence[str] | Sequence[list[int]] | Sequence[Chat],
        truncate_to: int | None,
        dimensions: int | None,
        objections: Objections,
        options: PoolingOptions,
    ) -> tuple[list[list[float]], int]:
        keep = self._kept_length(truncate_to)
        prompt = choose_prompt(self._text, options, objections)
        is_asked = options.prompt_name or options.input_type
        if prompt and is_asked and not isinstance(inputs[0], str):
            param = "prompt_name" if options.prompt_name else "input_type"
            objections.reject_unless_warn(param, "a prompt goes only before a plain text.")

        def encode(source: str | list[int] | Chat) -> Encoded:
            if isinstance(source, Chat):
                # The template writes its own prompt and special tokens.
                bare = replace(options, add_special_tokens=bool(options.add_special_tokens))
                return self._encode("input", "", self._render(source, objections), keep, bare)
            return self._encode("input", prompt, source, keep, options)

        batch = await in_thread(lambda: [encode(each) for each in inputs])
        vectors, tokens = await self._pool(batch, options, objections)
        whole = len(vectors[0])
        if (
            dimensions
            and dimensions != whole
            and (reason := self._dimensions_problem(dimensions, whole))
        ):
            objections.reject_unless_warn("dimensions", reason)
            dimensions = None
        if (size := dimensions or self._embedder.truncate_dim or whole) < whole:
            # sentence-transformers does not normalise again after the checkpoint's own truncation.
            usually = bool(dimensions) and self._embedder.normalize
            normalize = usually if options.use_activation is None else options.use_activation
            vectors = await asyncio.to_thread(_shorten, vectors, size, normalize)
        return vectors, tokens

    async def score(
        self, pairs: Pairs, objections: Objections, options: PoolingOptions
    ) -> tuple[list[float], int]:
        """Score by the cosine of the two vectors, as vLLM does with an embedder."""
        for name in pairs.variables:
            objections.reject_unless_warn(name, "an embedding model has no template to put it in.")
        if options.use_activation is False:
            reason = "an embedding model scores by the cosine, which has no activation."
            objections.reject_if_strict("use_activation", reason)
        for_query, for_document = search_prompts(self._text) or (self._text.default_prompt,) * 2
        if options.prompt_name is not None:
            for_query = choose_prompt(self._text, options, objections)
        keep = self._kept_length(pairs.truncate_to)
        sides = [
            ("query", for_query, pairs.queries, pairs.query_tokens),
            ("documents", for_document, pairs.documents, pairs.document_tokens),
        ]
        batch = await in_thread(
            lambda: [
                self._encode(param, prompt, text, keep, options, most)
                for param, prompt, texts, most in sides
                for text in texts
            ]
        )
        vectors, tokens = await self._pool(batch, options, objections)
        units = await asyncio.to_thread(_unit, vectors, self._embedder.truncate_dim)
        queries, documents = np.split(units, [len(pairs.queries)])
        return (queries * documents).sum(axis=1).tolist(), tokens

    def _encode(
        self,
        param: str,
        prompt: str,
        source: str | list[int],
        keep: int,
        options: PoolingOptions,
        most: int | None = None,
    ) -> Encoded:
        stop_if_abandoned()
        frame, unpooled = self._frames[options.add_special_tokens is not False], 0
        side = options.truncation_side
        if isinstance(source, str):
            ids = self._tokens(prompt, source, keep, most, side)
            ids = truncate(ids, max(keep - frame.size, 1), side, len(self._prompt_ids(prompt)))
            ids = frame.around(ids)[0]
            if prompt and not self._embedder.include_prompt:
                # sentence-transformers tokenizes the prompt alone, and omits a closing special
                # token.
                alone = frame.around(self._codec.encode(prompt))[0]
                is_closed = not self._codec.special_ids.isdisjoint(alone[-1:])
                unpooled = min(len(alone) - is_closed, len(ids) - 1)
        else:
            ids = truncate(source, keep, side)
        self._check(param, ids)
        return Encoded(ids, None, unpooled, options.use_activation, options.cache_salt)

    def _dimensions_problem(self, dimensions: int, whole: int) -> str | None:
        if dimensions > whole:
            return f"this model's vectors have only {whole} dimensions."
        if dimensions == self._embedder.truncate_dim:
            return None
        if not self._can_shorten:
            return (
                f"this model's vectors have {whole} dimensions, and it does not say that they "
                "can be cut. If it is a Matryoshka model, start the server with --matryoshka."
            )
        if (sizes := self._embedder.sizes) and dimensions not in sizes:
            return f"this model was trained for {', '.join(map(str, sizes))}."
        return None


def _shorten(vectors: list[list[float]], size: int, normalize: bool) -> list[list[float]]:
    return _unit(vectors, size).tolist() if normalize else [vector[:size] for vector in vectors]


def _unit(vectors: list[list[float]], size: int | None) -> np.ndarray:
    rows = np.array(vectors)[:, :size]
    unit: np.ndarray = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
    return unit
