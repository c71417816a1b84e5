"""A failure in prefill, join or step costs only the sequences that cannot run alone."""

import resource
import sys

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from endturn.core.errors import EngineError
from endturn.engines.base import EngineRequest
from endturn.engines.transformers.paths import batch
from endturn.engines.transformers.sampler import Sampler
from endturn.engines.transformers.scheduler import ScheduledRow, Scheduler
from tests.engines.transformers.compare import GREEDY, greedy
from tests.engines.transformers.tiny import write_text_model
from tests.support.models import write_tiny
from tests.support.server import Server

PROMPTS = [list(range(10 * i, 10 * i + length)) for i, length in enumerate([9, 3, 20, 1, 6], 1)]
LENGTHS = [12, 4, 9, 7, 12]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return write_text_model(folder, "llama", num_hidden_layers=2, vocab_size=128)


@pytest.fixture(scope="module")
def expected(model):
    return [greedy(model, *each) for each in zip(PROMPTS, LENGTHS, strict=True)]


@torch.inference_mode()
def run(model, path="fast", fails=lambda positions: False):
    """Return each answer or its error. A failure comes between layers, so the cache is uneven."""
    scheduler = Scheduler(model, path, max_rows=8, cache_bytes=2**30)
    requests = [
        EngineRequest(p, GREEDY, n, frozenset()) for p, n in zip(PROMPTS, LENGTHS, strict=True)
    ]
    answers = {ScheduledRow(request, Sampler(request, None), None): [] for request in requests}
    scheduler.waiting.extend(answers)

    def hook(_, arguments, options):
        if fails(options["position_ids"]):
            raise RuntimeError("can't allocate memory")

    with model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True):
        for _ in range(1000):
            for row, output in scheduler.step():
                failed = isinstance(output, Exception)
                answers[row] = type(output) if failed else [*answers[row], *output.token_ids]
    assert not scheduler.has_work
    return list(answers.values())


@settings(max_examples=8)
@given(room=st.integers(1, 5), unlucky=st.sets(st.integers(0, 12)))
def test_steps_that_fail_together_lose_nothing(model, expected, room, unlucky):
    steps = iter(range(10_000))

    def fails(positions):
        return len(positions) > (1 if next(steps) in unlucky else room)

    assert run(model, fails=fails) == expected


@pytest.mark.parametrize("path", ["fast", "plain"])
@pytest.mark.parametrize("position", [19, 23], ids=["in prefill", "in a step"])
def test_row_that_cannot_run_fails_alone(model, expected, path, position):
    """Only the third row reaches position 20, and only its prompt ends at 19."""

    def fails(positions):
        return positions.max() == position and (position > 19 or positions.numel() == 20)

    assert run(model, path, fails) == [*expected[:2], EngineError, *expected[3:]]


@pytest.mark.parametrize("room", [1, 2, 3])
@pytest.mark.parametrize("method", ["extend", "keep"])
def test_rows_that_cannot_be_copied_together_lose_nothing(
    model, expected, monkeypatch, caplog, method, room
):
    cache_of = batch._cache_of

    def scarce(key_values):
        caller = sys._getframe(1).f_code.co_name
        if caller == method and key_values and len(key_values[0][0]) > room:
            raise MemoryError
        return cache_of(key_values)

    monkeypatch.setattr(batch, "_cache_of", scarce)
    assert run(model) == expected
    assert "The batch failed" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's memory")
def test_server_that_runs_out_of_memory_answers_everyone(tmp_path):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 256}
    folder = write_tiny(tmp_path, **heads)  # 64 KiB of KV cache a token.
    with Server(folder, "--kv-cache-memory-bytes", 2**33) as server:
        long = server.complete([100] * 1000, max_tokens=300, ignore_eos=True, stream=True)
        next(long)
        process = psutil.Process(server.process.pid)
        limit = process.memory_info().data + 2**29
        process.rlimit(resource.RLIMIT_DATA, (limit, limit))
        joining = server.complete(n=32, temperature=1, ignore_eos=True)
        assert joining.usage.completion_tokens == 32 * 8
        assert list(long)[-1].choices[0].finish_reason == "length"
        assert "The batch failed" in server.log
