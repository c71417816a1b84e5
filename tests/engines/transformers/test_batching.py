"""Rows that join and leave a running batch generate what each would have generated alone."""

import pytest
from transformers import AutoModelForCausalLM

from endturn.core.params import GenerationParams
from endturn.engines.base import EngineRequest
from endturn.engines.transformers.loading import TransformersSettings
from tests.engines.transformers.compare import assert_equals_generate, run_staggered
from tests.support.models import SMOL, write_tiny

# Large weights make a random model's choices depend on its whole context.
SHAPE = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}


@pytest.mark.slow
def test_real_model_equals_generate(reference):
    assert_equals_generate(SMOL, reference, [3, 40, 1, 12], TransformersSettings("float32"))


def test_rows_that_outgrow_the_cache_wait_and_resume(tmp_path):
    folder = write_tiny(tmp_path, **SHAPE)
    bytes_per_token = 2 * 2 * 2 * 16 * 4
    settings = TransformersSettings(kv_cache_memory_bytes=100 * bytes_per_token)
    assert_equals_generate(folder, AutoModelForCausalLM.from_pretrained(folder), [24] * 5, settings)


def test_seeded_row_is_the_same_alone_and_among_others(tiny_checkpoint):
    sequences = [
        EngineRequest(
            [7, 8, 9][: 1 + seed % 3], GenerationParams(top_k=5 + seed), 12, frozenset(), seed
        )
        for seed in range(4)
    ]
    together = run_staggered(tiny_checkpoint, sequences, TransformersSettings())
    assert together[2:3] == run_staggered(tiny_checkpoint, sequences[2:3], TransformersSettings())
