"""Rows that join and leave a running batch say what each would have said alone."""

import asyncio
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from endturn.engines.base import EngineRequest
from endturn.engines.transformers.engine import TransformersEngine
from endturn.engines.transformers.loading import Settings
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.params import GenerationParams
from tests.support.models import SMOL, write_tiny

GREEDY = GenerationParams(temperature=0)
# Large weights make a random model's choices depend on its whole context.
SHAPE = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "head_dim": 16},
    "gpt2": {},
    "phi": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    "mamba": {"state_size": 4},
}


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
    opening = [chance.randrange(100, 9000) for _ in range(6)]  # For the prefix cache to find.
    prompts = [opening + [chance.randrange(100, 9000) for _ in range(n)] for n in lengths]
    sequences = [EngineRequest(p, GREEDY, chance.randint(8, 20), frozenset()) for p in prompts]
    expected = [
        model.generate(
            torch.tensor([s.prompt_ids]),
            do_sample=False,
            max_new_tokens=s.max_tokens,
            eos_token_id=-1,
            pad_token_id=0,
        )[0, len(s.prompt_ids) :].tolist()
        for s in sequences
    ]
    assert run_staggered(name, sequences, settings) == expected


def test_real_model_equals_generate(reference):
    assert_equals_generate(SMOL, reference, [3, 40, 1, 12], Settings("float32"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_equals_generate(tmp_path, architecture):
    folder = write_tiny(tmp_path, architecture, **SHAPE, **ARCHITECTURES[architecture])
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert_equals_generate(folder, model, [3, 300, 1, 12, 3], Settings())


def test_rows_that_outgrow_the_cache_wait_and_resume(tmp_path):
    folder = write_tiny(tmp_path, **SHAPE)
    bytes_per_token = 2 * 2 * 2 * 16 * 4
    settings = Settings(kv_cache_memory_bytes=100 * bytes_per_token)
    assert_equals_generate(folder, AutoModelForCausalLM.from_pretrained(folder), [24] * 5, settings)


def test_seeded_row_is_the_same_alone_and_among_others(tiny_checkpoint):
    sequences = [
        EngineRequest(
            [7, 8, 9][: 1 + seed % 3], GenerationParams(top_k=5 + seed), 12, frozenset(), seed
        )
        for seed in range(4)
    ]
    together = run_staggered(tiny_checkpoint, sequences, Settings())
    assert together[2:3] == run_staggered(tiny_checkpoint, sequences[2:3], Settings())
