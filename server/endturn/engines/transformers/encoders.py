"""The transformers engines for embeddings, scores and transcription."""

import asyncio
import math
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoFeatureExtractor

from endturn.core.errors import EngineError, SetupError, first_line
from endturn.core.queue_time import QueueWait
from endturn.engines.base import Capabilities, Clip, Encoded, Score
from endturn.engines.lifetime import close_step
from endturn.engines.transformers.default_dtype import DEFAULT_DTYPE
from endturn.engines.transformers.loading import (
    TransformersSettings,
    context_length,
    free_weights,
    load_model,
)
from endturn.engines.transformers.paths.forward import cache_name
from endturn.engines.transformers.sampler import Sampler, score
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import read_json
from endturn.model.heads import Embedder

T = TypeVar("T")

# Each function takes the hidden states to pool, and the first one's position in the input.
_POOLERS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "mean": lambda states, _: states.mean(dim=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(dim=0) / math.sqrt(len(states)),
    "weightedmean": lambda states, first: _weighted_mean(states, first),
    "max": lambda states, _: states.amax(dim=0),
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
}
# Requests take turns batch by batch, so this bounds how long a small one waits for a large one.
_BATCH_TOKENS = 4096
_SPEECH_PARAMS = frozenset(
    {
        *("temperature", "seed", "top_p", "top_k", "min_p"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    }
)


class _ThreadedModel:
    """A model on its own thread, where requests take turns one step at a time."""

    name = "transformers"

    def __init__(self, checkpoint: Checkpoint, settings: TransformersSettings) -> None:
        """Load the model. This blocks, and needs no event loop."""
        self._born_at = time.monotonic()
        self.capabilities = Capabilities(frozenset(), context_length(checkpoint, settings))
        self._model = load_model(checkpoint, settings)
        self._modules = weakref.WeakSet(self._model.modules())
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._waiting = 0
        self._steps = 0

    def check_health(self) -> None:
        """Do nothing. A failure ends only its own request, so this engine never dies."""

    def progress(self) -> int | None:
        return self._steps if self._waiting else None

    async def aclose(self) -> None:
        await close_step(self.close)

    def close(self) -> None:
        """Wait for the steps that have been asked for, and free the weights."""
        self._thread.shutdown()
        for name in ("_model", "_dense"):
            vars(self).pop(name, None)
        free_weights(self._modules, self._born_at)

    async def _step(self, work: Callable[..., T], *arguments: object) -> T:
        self._waiting += 1
        try:
            step = DEFAULT_DTYPE.kept()(torch.inference_mode()(work))
            return await asyncio.wrap_future(self._thread.submit(step, *arguments))
        except RuntimeError as error:  # The usual cause is a lack of memory.
            raise EngineError(f"The model failed: {first_line(error)}") from None
        finally:
            self._waiting -= 1
            self._steps += 1


class TransformersPooling(_ThreadedModel):
    """Runs an embedder or a cross-encoder, in batches of inputs of similar length."""

    def __init__(self, checkpoint: Checkpoint, settings: TransformersSettings) -> None:
        embedder = checkpoint.head if isinstance(checkpoint.head, Embedder) else None
        super().__init__(checkpoint, settings)
        self._embedder = embedder
        layers = [_dense(checkpoint.folder / path) for path in embedder.dense] if embedder else []
        self._dense = nn.Sequential(*layers).to(self._model.device)
        # A decoder with a scoring head finds each row's end by the pad token. Without such a token,
        # inputs run one at a time.
        self._pad_id = getattr(self._model.config, "pad_token_id", None)
        self._batch_tokens = _BATCH_TOKENS if embedder or self._pad_id is not None else 0

    async def pool(self, inputs: list[Encoded]) -> list[list[float]]:
        vectors: dict[int, list[float]] = {}
        for indexes in _batches(inputs, self._batch_tokens):
            results = await self._step(self._run, [inputs[i] for i in indexes], QueueWait())
            vectors.update(zip(indexes, results, strict=True))
        return [vectors[index] for index in range(len(inputs))]

    def _run(self, batch: list[Encoded], wait: QueueWait) -> list[list[float]]:
        wait.end()
        width, device = len(batch[0].ids), self._model.device

        def padded(rows: list[list[int]], pad: int) -> Tensor:
            return torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device)

        tensors = {
            "input_ids": padded([each.ids for each in batch], self._pad_id or 0),
            "attention_mask": padded([[1] * len(each.ids) for each in batch], 0),
        }
        if batch[0].types:
            tensors["token_type_ids"] = padded([each.types or [] for each in batch], 0)
        output = self._model(**tensors)
        if not self._embedder:
            logits: list[list[float]] = output.logits.float().tolist()
            return logits
        states, modes = output.last_hidden_state.float(), self._embedder.modes
        pooled = []
        for row, each in zip(states, batch, strict=True):
            kept = row[each.unpooled : len(each.ids)]
            pooled.append(torch.cat([_POOLERS[mode](kept, each.unpooled) for mode in modes]))
        vectors: Tensor = self._dense(torch.stack(pooled))
        asked = batch[0].normalize  # A batch comes from one request.
        normalize = self._embedder.normalize if asked is None else asked
        return (nn.functional.normalize(vectors) if normalize else vectors).tolist()


class TransformersSpeech(_ThreadedModel):
    """Runs an encoder-decoder model that turns speech into tokens."""

    def __init__(self, checkpoint: Checkpoint, settings: TransformersSettings) -> None:
        super().__init__(checkpoint, settings)
        self._features = AutoFeatureExtractor.from_pretrained(checkpoint.folder)
        self._slots = asyncio.Semaphore(self.capabilities.max_sequences)  # Each clip holds a cache.
        self._heard: dict[int, Any] = {}
        self.capabilities = replace(self.capabilities, params=_SPEECH_PARAMS)

    async def transcribe(self, clip: Clip) -> list[tuple[int, Score]]:
        """Decode one token per step, so that clips take turns and an abandoned one ends at once."""
        steps, tokens = self._decode(clip, QueueWait()), []
        async with self._slots:
            while token := await self._step(lambda: next(steps, None)):
                tokens.append(token)
        return tokens

    def _encode(self, clip: Clip) -> Any:
        """Run the encoder once for a window. Retries and beams reuse it while the window lives."""
        if (encoded := self._heard.get(key := id(clip.samples))) is None:
            model, rate = self._model, self._features.sampling_rate
            features = self._features(clip.samples, sampling_rate=rate, return_tensors="pt")
            inputs = features.input_features.to(model.device, model.dtype)
            encoded = self._heard[key] = model.get_encoder()(inputs)
            weakref.finalize(clip.samples, self._heard.pop, key, None)
            # Any number of windows may be waiting for a slot, so only the newest are kept.
            for old in list(self._heard)[: -self.capabilities.max_sequences]:
                self._heard.pop(old, None)
        return encoded

    def _decode(self, clip: Clip, wait: QueueWait) -> Iterator[tuple[int, Score]]:
        wait.end()
        model, sequence, encoded = self._model, clip.sequence, self._encode(clip)
        sampler, tokens = Sampler(sequence, None), list(sequence.prompt_ids)
        ids, cache = sequence.prompt_ids, None
        for _ in range(sequence.max_tokens):
            output = model(
                encoder_outputs=encoded,
                decoder_input_ids=torch.tensor([ids], device=model.device),
                use_cache=True,
                **{cache_name(model): cache},
            )
            logits = output.logits[0, -1].float().cpu()
            tokens.append(chosen := sampler.choose(logits, tokens))
            yield chosen, score(logits[None], [chosen], sequence.logprobs or 0)[0]
            if chosen in sequence.stop_ids:
                return
            ids, cache = [chosen], output[cache_name(model)]


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), device=states.device)
    return (states * weights[:, None]).sum(dim=0) / weights.sum()


def _dense(folder: Path) -> nn.Module:
    """Load one of sentence-transformers' Dense modules."""
    config = read_json(folder / "config.json")
    try:
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        if (path := folder / "model.safetensors").is_file():
            weights = load_file(path)
        else:
            weights = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        linear.load_state_dict({k.removeprefix("linear."): v for k, v in weights.items()})
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        return nn.Sequential(linear, getattr(nn, activation)())
    except Exception as error:  # Each file format raises its own exceptions.
        raise SetupError(f"The layer in {folder} did not load: {first_line(error)}") from None


def _batches(inputs: list[Encoded], tokens: int) -> Iterator[list[int]]:
    """Group the indexes of inputs of similar length, longest first, to keep padding small."""
    indexes = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids))
    while indexes:
        count = max(tokens // len(inputs[indexes[0]].ids), 1)
        yield indexes[:count]
        indexes = indexes[count:]
