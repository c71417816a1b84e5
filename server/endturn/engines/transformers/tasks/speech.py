"""Speech to tokens, with a transformers encoder and decoder."""

import asyncio
from collections.abc import Iterator

import torch
from transformers import AutoFeatureExtractor

from endturn.engines.base import Clip, Score
from endturn.engines.transformers.loading import Settings
from endturn.engines.transformers.paths.forward import cache_name
from endturn.engines.transformers.tasks.threaded import ThreadedModel
from endturn.model.checkpoint import Checkpoint

# Below it, dividing by the temperature overflows.
_GREEDY = 1e-5


class TransformersSpeech(ThreadedModel):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self._features = AutoFeatureExtractor.from_pretrained(checkpoint.folder)
        self._places = asyncio.Semaphore(self.capabilities.max_sequences)  # Each holds a cache.

    async def transcribe(self, clip: Clip) -> list[tuple[int, Score]]:
        """A token a step, so that clips take turns and an abandoned one ends at once."""
        steps, tokens = self._decode(clip), []
        async with self._places:
            while token := await self._step(lambda: next(steps, None)):
                tokens.append(token)
        return tokens

    def _decode(self, clip: Clip) -> Iterator[tuple[int, Score]]:
        model, rate = self._model, self._features.sampling_rate
        features = self._features(clip.samples, sampling_rate=rate, return_tensors="pt")
        heard = model.get_encoder()(features.input_features.to(model.device, model.dtype))
        generator = None if clip.seed is None else torch.Generator().manual_seed(clip.seed)
        banned = torch.tensor(list(clip.banned), dtype=torch.long)
        ids, cache = clip.prompt_ids, None
        for _ in range(clip.max_tokens):
            output = model(
                encoder_outputs=heard,
                decoder_input_ids=torch.tensor([ids], device=model.device),
                use_cache=True,
                **{cache_name(model): cache},
            )
            logprobs = output.logits[0, -1].float().log_softmax(0).cpu()
            allowed = logprobs.index_fill(0, banned, -torch.inf)
            if clip.temperature < _GREEDY:
                chosen = int(allowed.argmax())
            else:
                weights = (allowed / clip.temperature).softmax(0)
                chosen = int(weights.multinomial(1, generator=generator))
            values, others = logprobs.topk(clip.alternatives)
            top = list(zip(others.tolist(), values.tolist(), strict=True))
            rank = int((logprobs >= logprobs[chosen]).sum())
            yield chosen, Score(float(logprobs[chosen]), rank, top)
            if chosen == clip.stop_id:
                return
            ids, cache = [chosen], output[cache_name(model)]
