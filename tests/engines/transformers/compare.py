"""Compares the engine with `model.generate`."""

import asyncio
import random

import torch

from endturn.core.params import GenerationParams
from endturn.engines.base import EngineRequest
from endturn.engines.transformers.engine import TransformersEngine
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source

GREEDY = GenerationParams(temperature=0)


def run_staggered(name, sequences, settings):
    """Each sequence starts after its predecessor's first tokens, beside one that is cancelled."""

    async def main():
        engine = TransformersEngine(load_checkpoint(Source(str(name))), settings)

        async def finish(stream, delta):
            ids = list(delta.token_ids)
            while not delta.finish:
                delta = await stream.next()
                ids += delta.token_ids
            return ids

        jobs = []
        for sequence in sequences:
            doomed = await engine.start(EngineRequest([5] * 30, GREEDY, 500, frozenset()))
            stream = await engine.start(sequence)
            await doomed.next()
            await doomed.aclose()
            jobs.append(asyncio.create_task(finish(stream, await stream.next())))
        answers = await asyncio.gather(*jobs)
        await engine.aclose()
        return answers

    return asyncio.run(main())


def assert_equals_generate(name, model, lengths, settings):
    chance = random.Random(0)
    opening = [chance.randrange(100, 9000) for _ in range(6)]  # The prefix cache should find this.
    prompts = [opening + [chance.randrange(100, 9000) for _ in range(n)] for n in lengths]
    sequences = [EngineRequest(p, GREEDY, chance.randint(8, 20), frozenset()) for p in prompts]
    expected = [greedy(model, s.prompt_ids, s.max_tokens) for s in sequences]
    assert run_staggered(name, sequences, settings) == expected


def greedy(model, ids, count):
    # Where longrope switches its factors, the cache of `generate` goes wrong.
    output = model.generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=-1,
        pad_token_id=0,
        use_cache="longrope" not in str(model.config),
    )
    return output[0, len(ids) :].tolist()
