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

from vllm.v1.sample.logits_processor import BatchUpdate, MoveDirectionality
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

from endturn.engines.base import EngineRequest
from endturn.engines.logits import NEVER, Bans, Narrowing, is_greedy
from endturn.engines.vllm.processor_v1 import BansProcessor, NarrowingProcessor
from endturn.engines.vllm.processor_v2 import Processor
from endturn.engines.vllm.sampling import to_sampling_params
from endturn.params import GenerationParams

VOCAB_SIZE, CONTEXT = 24, 64


def request(prompt=(1, 2, 3), runs=(), **params):
    return EngineRequest([*prompt], GenerationParams(**params), 9, frozenset(), banned_runs=runs)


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


def random_request(rng):
    """Return a request and its answer so far, from so few tokens that every rule often matches."""

    def tokens(count):
        return rng.choices([0, 1, 2, VOCAB_SIZE - 1][: rng.randint(1, 4)], k=count)

    params = {
        "temperature": rng.choice([0, 1e-6, 2e-5, 0.003, 0.5, 1.5]),
        "min_p": rng.choice([0, 0.05, 1]),
        "top_k": rng.choice([-1, 0, 3, 2**31 - 1]),
        "top_p": rng.choice([0.3, 0.9, 1]),
        "top_p_decay": rng.choice([1, 1, 0.7, 0.95]),
        "top_p_min": rng.choice([1e-6, 0.5]),
        "top_p_reset_ids": tokens(rng.randint(0, 2)),
        "no_repeat_ngram_size": rng.choice([0, 0, 0, 1, 2, 3, 9, 10, 18, 128]),
    }
    runs = tuple(tuple(tokens(rng.randint(2, 5))) for _ in range(rng.choice([0, 0, 1, 6])))
    return request(tokens(rng.randint(1, 24)), runs, **params), tokens(rng.randint(0, 30))


def random_logits(rng, sequences):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    logits = torch.randn(len(sequences), VOCAB_SIZE, generator=generator)
    for row, sequence in zip(logits, sequences, strict=True):
        row *= sequence.params.temperature or 1  # Or a low temperature would leave one token.
        if rng.random() < 0.3:  # A grammar leaves few tokens, and the bans may cover them all.
            row[rng.randint(1, 3) :] = NEVER
    return logits


def by_the_rule(logits, sequence, history):
    history, prompt_length = torch.tensor(history), len(sequence.prompt_ids)
    if bans := Bans.of(sequence):
        logits = bans.apply(logits, history, prompt_length)
    if not is_greedy(sequence.params):
        logits = Narrowing.of(sequence.params).apply(logits, history[prompt_length:])
    return logits


def assert_follows_the_rule(processed, logits, sequence, history):
    """Finish the row with the steps that are left to vLLM, and compare the distributions."""
    params = to_sampling_params(sequence, blanks=False)
    if params.temperature:
        processed = Narrowing(params.temperature, params.min_p, 0, 1, 1, 1, ()).apply(processed, [])
        top_k = min(params.top_k, VOCAB_SIZE) if params.top_k > 0 else VOCAB_SIZE
        limits = torch.tensor([top_k]), torch.tensor([params.top_p])
        [processed] = apply_top_k_top_p_pytorch(processed[None], *limits)
    expected = by_the_rule(logits, sequence, history)
    torch.testing.assert_close(processed.softmax(0), expected.softmax(0))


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


def test_odd_rows_neither_raise_nor_turn_into_nans():
    """Either would kill the engine for everyone."""
    runner = Runner(2)
    runner.admit(0, request([1, VOCAB_SIZE + 9, 1], no_repeat_ngram_size=2), [])
    runner.admit(1, request(top_p_decay=0.5, temperature=0.001), [])
    runner.processor.apply_staged_writes()
    logits = torch.tensor([[0.0], [NEVER]]).repeat(1, VOCAB_SIZE)
    context = replace(runner.prepare([0, 1], [3, 3]), seq_lens_upper_bound_np=np.array([99, 99]))
    assert runner.processor.apply(logits.clone(), context).equal(logits)
