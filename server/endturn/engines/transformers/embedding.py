"""Embeddings from a transformers encoder."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from endturn.engines.base import Capabilities
from endturn.engines.transformers.loading import Settings, context_length, load_encoder
from endturn.errors import SetupError
from endturn.model.checkpoint import Checkpoint
from endturn.model.pooling import Pooling

_POOLERS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda states: states.mean(dim=0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}
# Requests take turns by the batch, so this bounds how long a small one waits for a large one.
_BATCH_TOKENS = 4096


class TransformersEmbeddings:
    name = "transformers"

    def __init__(self, checkpoint: Checkpoint, pooling: Pooling, settings: Settings) -> None:
        if pooling.other_modules or pooling.mode not in _POOLERS:
            what = ", ".join(pooling.other_modules) or f"{pooling.mode} pooling"
            raise SetupError(f"The transformers engine cannot run this model's {what}.")
        self.capabilities = Capabilities(frozenset(), context_length(checkpoint, settings))
        self._pooling = pooling
        self._model = load_encoder(checkpoint, settings.dtype)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._waiting = 0
        self._steps = 0

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        vectors: dict[int, list[float]] = {}
        loop = asyncio.get_running_loop()
        self._waiting += 1
        try:
            for places in _batches(inputs):
                batch = [inputs[place] for place in places]
                results = await loop.run_in_executor(self._thread, self._run, batch)
                vectors.update(zip(places, results, strict=True))
                self._steps += 1
        finally:
            self._waiting -= 1
        return [vectors[place] for place in range(len(inputs))]

    def check_health(self) -> None:
        """A failure belongs to the request that met it, so there is no dead state."""

    def progress(self) -> int | None:
        return self._steps if self._waiting else None

    async def aclose(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run(self, batch: list[list[int]]) -> list[list[float]]:
        width, device = len(batch[0]), self._model.device
        ids = torch.tensor([row + [0] * (width - len(row)) for row in batch], device=device)
        lengths = torch.tensor([len(row) for row in batch], device=device)
        with torch.inference_mode():
            mask = torch.arange(width, device=device) < lengths[:, None]
            states = self._model(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        pool = _POOLERS[self._pooling.mode]
        vectors = torch.stack([pool(s[: len(row)]) for s, row in zip(states, batch, strict=True)])
        if self._pooling.normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=1)
        return vectors.tolist()


def _batches(inputs: list[list[int]]) -> Iterator[list[int]]:
    """Places of inputs of similar length, longest first, so that little is padding."""
    places = sorted(range(len(inputs)), key=lambda place: -len(inputs[place]))
    while places:
        count = max(_BATCH_TOKENS // len(inputs[places[0]]), 1)
        yield places[:count]
        places = places[count:]
