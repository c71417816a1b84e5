"""Our logits processor, given what vLLM's model runner gives it."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("vllm")

from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

from endturn.engines.logits import NEVER
from endturn.engines.vllm.processor_v2 import Processor
from endturn.engines.vllm.sampling import to_sampling_params
from tests.engines.vllm.one_row import (
    VOCAB_SIZE,
    assert_follows_the_rule,
    random_logits,
    random_request,
    request,
)

CONTEXT = 64


class Runner:
    """The V2 runner's buffers, around our processor."""

    def __init__(self, slots, device="cpu"):
        self.device = torch.device(device)
        self.tokens, self.prompt_lengths = (
            np.zeros((slots, CONTEXT), np.int32),
            np.zeros(slots, int),
        )
        self.states = LogitsProcRequestState(
            device=self.device,
            max_num_reqs=slots,
            vocab_size=VOCAB_SIZE,
            all_token_ids=SimpleNamespace(),
            prompt_len=SimpleNamespace(np=self.prompt_lengths),
            prefill_len=None,
            total_len=None,
        )
        self.processor = Processor(None, self.states)

    def admit(self, slot, sequence, answer):
        history = sequence.prompt_ids + answer
        self.tokens[slot, : len(history)] = history
        self.prompt_lengths[slot] = len(sequence.prompt_ids)
        return self.processor.add_request(slot, to_sampling_params(sequence, blanks=False))

    def prepare(self, slots, lengths):
        self.states.all_token_ids.gpu = torch.tensor(self.tokens).to(self.device)
        self.states.prompt_len.gpu = torch.tensor(self.prompt_lengths).int().to(self.device)
        mapping = torch.tensor(slots).to(self.device)
        return LogitsContext(
            expanded_idx_mapping=mapping,
            idx_mapping=mapping,
            idx_mapping_np=np.array(slots),
            expanded_local_pos=None,
            input_ids=None,
            pos=torch.tensor(lengths).to(self.device) - 1,
            seq_lens_upper_bound_np=np.array([*lengths, 0, 0]),  # As padded for a CUDA graph.
        )


class Operations(TorchDispatchMode):
    """Records the tensor operations, each of which is a kernel launch on a GPU."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.names.append(str(operation))
            self.devices |= {arg.device.type for arg in tree_leaves(args) if torch.is_tensor(arg)}
        return operation(*args, **(kwargs or {}))


FEATURES = {
    "low temperature": [request(temperature=0.001, top_p=0.9, top_k=5, min_p=0.1)],
    "words": [request(runs=((5, 6), (1, 2, 3), (4, 4, 4, 4)))],
    "n-grams": [request(no_repeat_ngram_size=3)],
    "long n-grams": [request(no_repeat_ngram_size=30)],
    "decay": [request(top_p=0.9, top_p_decay=0.9)],
    "decay with resets": [request(top_k=9, top_p_decay=0.9, top_p_reset_ids=[4, 5])],
}
FEATURES["mixed"] = [request(), *(sequence for [sequence] in FEATURES.values())]


def one_step(sequences, rows):
    """Record the admission and the step, on a device where reading a value back raises."""
    runner = Runner(rows, "meta")
    with Operations() as admission:
        for slot in range(rows):
            runner.admit(slot, sequences[slot % len(sequences)], [7] * 40)
        runner.processor.apply_staged_writes()
    context = runner.prepare([*range(rows)], [43] * rows)
    logits = torch.zeros(rows, VOCAB_SIZE, device="meta")
    with Operations() as step:
        runner.processor.apply(logits, context)
    return admission, step


@pytest.mark.parametrize("feature", FEATURES)
def test_step_costs_the_same_for_any_number_of_rows_and_reads_no_host_memory(feature):
    sequences = FEATURES[feature]
    few, many = one_step(sequences, len(sequences)), one_step(sequences, 256)
    assert [each.names for each in few] == [each.names for each in many]
    assert many[1].devices == {"meta"}


@pytest.mark.parametrize("temperature", [0, 1e-6, 1e-5, 0.01, 1])
def test_greedy_and_ordinary_temperatures_cost_nothing(temperature):
    admission, step = one_step([request(temperature=temperature, top_p=0.9)], 256)
    assert admission.names == step.names == []


def test_low_temperature_leaves_the_sort_to_vllm():
    _, step = one_step(FEATURES["low temperature"], 256)
    assert not [name for name in step.names if "sort" in name]


@pytest.mark.parametrize("seed", range(20))
def test_batch_equals_the_rule_for_one_row_as_slots_are_recycled(seed):
    rng, runner, held = random.Random(seed), Runner(12), {}
    for _ in range(8):
        for slot in rng.sample(range(12), rng.randint(1, 8)):
            held[slot] = random_request(rng)
            runner.admit(slot, *held[slot])
        runner.processor.apply_staged_writes()
        slots = rng.sample([*held], rng.randint(1, len(held)))
        sequences = [held[slot][0] for slot in slots]
        # A history may stop short of its prompt's end, as it does while that is read in chunks.
        histories = [held[slot][0].prompt_ids + held[slot][1] for slot in slots]
        histories = [h[: rng.choice([len(h), rng.randint(1, len(h))])] for h in histories]
        logits = random_logits(rng, sequences)
        context = runner.prepare(slots, [*map(len, histories)])
        processed = runner.processor.apply(logits.clone(), context)
        for row in zip(processed, logits, sequences, histories, strict=True):
            assert_follows_the_rule(*row)


def test_odd_rows_neither_raise_nor_turn_into_nans():
    """Either would kill the engine for everyone."""
    runner = Runner(2)
    runner.admit(0, request([1, VOCAB_SIZE + 9, 1], no_repeat_ngram_size=2), [])
    runner.admit(1, request(top_p_decay=0.5, temperature=0.001), [])
    runner.processor.apply_staged_writes()
    logits = torch.tensor([[0.0], [NEVER]]).repeat(1, VOCAB_SIZE)
    context = replace(runner.prepare([0, 1], [3, 3]), seq_lens_upper_bound_np=np.array([99, 99]))
    assert runner.processor.apply(logits.clone(), context).equal(logits)
