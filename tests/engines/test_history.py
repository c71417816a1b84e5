"""The rules that read a sequence's history: bans, and `repetition_detection`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from endturn.core.params import GenerationParams, RepetitionDetection
from endturn.engines.base import EngineRequest
from endturn.engines.history import BanTracker, LoopDetector
from endturn.engines.logits import NEVER, Bans
from tests.support.models import CAT, force
from tests.support.server import refusal

LOOPING = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}, **force(CAT)}
HI = [{"role": "user", "content": "Hi"}]
TOKENS = st.lists(st.integers(0, 2), max_size=10)
RUNS = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=4).map(tuple), max_size=4)


@given(prompt=TOKENS, answer=TOKENS, branch=TOKENS, size=st.integers(0, 4), runs=RUNS)
def test_beams_and_llamacpp_ban_what_the_other_engines_ban(prompt, answer, branch, size, runs):
    params = GenerationParams(no_repeat_ngram_size=size)
    tracker = BanTracker(EngineRequest(prompt, params, 99, frozenset(), banned_runs=tuple(runs)))
    for token in answer:
        tracker.append(token)
    history = torch.tensor(prompt + answer + branch, dtype=torch.long)
    logits = Bans(size, runs).apply(torch.zeros(4), history, len(prompt))
    assert tracker.banned_next(branch) == {token for token in range(4) if logits[token] == NEVER}


@given(st.lists(st.integers(0, 2), max_size=40), st.integers(0, 3), st.integers(2, 4))
def test_a_loop_is_an_end_made_of_copies(tokens, smallest, count):
    rule = RepetitionDetection(min_pattern_size=smallest, max_pattern_size=4, min_count=count)
    detector = LoopDetector(rule, min_tokens=0)
    for length, token in enumerate(tokens, start=1):
        answer = tokens[:length]
        sizes = range(max(smallest, 1), 5)
        expected = any(
            answer[-size * count :] == answer[-size:] * count
            for size in sizes
            if size * count <= length
        )
        assert detector.loops_with(token) == expected


def test_stream_ends_with_the_reason(server):
    *_, last = chunks = [c.choices[0] for c in server.chat(stream=True, **LOOPING)]
    assert "".join(c.delta.content or "" for c in chunks) == " cat" * 3
    assert (last.finish_reason, last.stop_reason) == ("length", "repetition_detected")


def test_min_tokens_comes_first(server):
    assert server.chat(min_tokens=5, **LOOPING).usage.completion_tokens == 5


def test_other_dialects_keep_their_own_reasons_and_add_the_cause(transformers_server):
    post = transformers_server.http.post
    response = post("/v1/responses", json={"input": "Hi", "max_tokens": 8, **LOOPING}).json()
    assert (response["status"], response["stop_reason"]) == ("incomplete", "repetition_detected")
    message = post("/v1/messages", json={"messages": HI, "max_tokens": 8, **LOOPING}).json()
    assert (message["stop_reason"], message["stop_cause"]) == ("max_tokens", "repetition_detected")


@pytest.mark.parametrize(
    "rule",
    [
        {"max_pattern_size": 2},
        {"max_pattern_size": 2, "min_pattern_size": 3, "min_count": 2},
        {"max_pattern_size": 10**6, "min_count": 2},
        {"max_pattern_size": 2, "min_count": 2, "min_patern_size": 1},
    ],
)
def test_bad_rule_is_refused(transformers_server, rule):
    status, _, param = refusal(transformers_server.post_chat(repetition_detection=rule))
    assert (status, param.partition(".")[0]) == (400, "repetition_detection")
