"""The shared tensor functions, against transformers' processors."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import generation as hf

from endturn.core.params import GenerationParams
from endturn.engines.logits import Bans, Narrowing

SIZE = 12
HISTORIES = st.lists(st.integers(0, 3), min_size=1, max_size=16)


def logits_from(seed):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(seed)) * 2


def kept(logits):
    return logits.isfinite().flatten().tolist()


@given(history=HISTORIES, size=st.integers(1, 4))
def test_ngram_bans_equal_those_of_transformers(history, size):
    history, logits = torch.tensor(history), logits_from(0)
    expected = hf.NoRepeatNGramLogitsProcessor(size)(history[None], logits[None].clone())
    assert kept(Bans(size, ()).apply(logits, history, 1)) == kept(expected)


@given(
    answer=HISTORIES, runs=st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=3), max_size=5)
)
def test_banned_run_is_never_completed(answer, runs):
    banned = {run[-1] for run in runs if answer[1 - len(run) :] == run[:-1]}
    got = Bans(0, runs).apply(logits_from(0), torch.tensor([0, 1, *answer]), 2)
    assert kept(got) == [token not in banned for token in range(SIZE)]


def test_ban_that_would_leave_nothing_is_skipped():
    logits = logits_from(0)
    assert Bans(1, ()).apply(logits, torch.arange(SIZE), 0).equal(logits)


@given(
    seed=st.integers(0, 99),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    min_p=st.sampled_from([0.0, 0.1]),
    top_k=st.integers(1, SIZE),
    top_p=st.sampled_from([0.01, 0.5, 0.9]),
    decay=st.sampled_from([1.0, 0.7]),
    answer=st.lists(st.integers(0, 3), max_size=6),
)
def test_narrowing_equals_the_steps_of_transformers(
    seed, temperature, min_p, top_k, top_p, decay, answer
):
    current = top_p
    for token in answer:
        current = top_p if token == 0 else max(current * decay, min(0.2, top_p))
    steps = [
        hf.TemperatureLogitsWarper(temperature),
        hf.MinPLogitsWarper(min_p),
        hf.TopKLogitsWarper(top_k),
        hf.TopPLogitsWarper(current),
    ]
    expected = hf.LogitsProcessorList(steps)(None, logits_from(seed)[None])[0]
    params = GenerationParams(
        temperature=temperature, min_p=min_p, top_k=top_k, top_p=top_p,
        top_p_decay=decay, top_p_min=0.2, top_p_reset_ids=0,
    )  # fmt: skip
    got = Narrowing.of(params).apply(logits_from(seed), torch.tensor(answer, dtype=torch.long))
    torch.testing.assert_close(got.softmax(0), expected.softmax(0))
