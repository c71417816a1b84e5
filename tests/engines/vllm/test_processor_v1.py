"""Our logits processor on the V1 model runner. vLLM 0.36 has none, so this runs in `.venv-cpu`."""

import random
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm.v1.sample.logits_processor")

from vllm.v1.sample.logits_processor import BatchUpdate, MoveDirectionality

from endturn.engines.vllm.processor_v1 import BansProcessor, NarrowingProcessor
from endturn.engines.vllm.sampling import to_sampling_params
from tests.engines.vllm.one_row import (
    assert_follows_the_rule,
    random_logits,
    random_request,
)


@pytest.mark.parametrize("seed", range(5))
def test_v1_runner_follows_the_same_rule_as_rows_move(seed):
    rng, rows = random.Random(seed), [None] * 8
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=len(rows)))
    kinds = BansProcessor, NarrowingProcessor
    processors = [kind(config, torch.device("cpu"), False) for kind in kinds]
    for step in range(8):
        added = []
        for row in rng.sample(range(8), 2 if step else 8):
            sequence, answer = rows[row] = random_request(rng)
            params = to_sampling_params(sequence, blanks=False)
            added.append((row, params, sequence.prompt_ids, answer))
        a, b = rng.sample(range(8), 2)
        rows[a], rows[b] = rows[b], rows[a]
        update = BatchUpdate(8, removed=[], added=added, moved=[(a, b, MoveDirectionality.SWAP)])
        logits = random_logits(rng, [sequence for sequence, _ in rows])
        processed = logits.clone()
        for processor in processors:
            processor.update_state(update)
            processed = processor.apply(processed)
        for row, (sequence, answer) in enumerate(rows):
            history = sequence.prompt_ids + answer
            assert_follows_the_rule(processed[row], logits[row], sequence, history)
            answer.append(rng.randrange(3))
