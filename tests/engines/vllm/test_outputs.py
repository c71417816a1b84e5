"""Most tokens bypass vLLM's output processor, whose other work must still be done."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tests.support import moved
from tests.support.models import CAT, force
from tests.support.server import Server, wait_until

MIXED = [
    {"prompt": "One, two, three,", "max_tokens": 9},
    {"prompt": "The capital of France is", "max_tokens": 6, "logprobs": 0},
    {"prompt": "Monday, Tuesday,", "max_tokens": 3},
    {"prompt": "def add(a, b):", "max_tokens": 8, "logprobs": 3},
    {"prompt": "Roses are red,", "max_tokens": 4, "logprobs": 1},
]


def texts(stream):
    return [chunk.choices[0].text for chunk in stream]


def answer(server, fields):
    """A streamed completion's text, and each logprob under its position and token."""
    choices = [chunk.choices[0] for chunk in server.complete(stream=True, **fields)]
    places = [top for c in choices if c.logprobs for top in c.logprobs.top_logprobs]
    assert len(places) == (fields["max_tokens"] if "logprobs" in fields else 0)
    scores = {(i, token): score for i, top in enumerate(places) for token, score in top.items()}
    return "".join(choice.text for choice in choices), scores


def answers_in_mixed_traffic(server):
    """Two plain streams lead every batch, and one of them is aborted while the others run."""
    endless = {"max_tokens": 8000, "stream": True, **force(CAT)}
    with server.complete(**endless) as leaver, server.complete(**endless) as stayer:
        assert texts(islice(leaver, 2)) and texts(islice(stayer, 2))
        with ThreadPoolExecutor(len(MIXED)) as pool:
            answers = pool.map(lambda fields: answer(server, fields), MIXED)
            texts(islice(leaver, 4))
            leaver.close()
        assert set("".join(texts(islice(stayer, 8))).split()) == {"cat"}
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0, "both are aborted")
    return list(answers)


def approx(answers):
    """The size of a batch changes the order of the sums in a matrix product."""
    return [(text, pytest.approx(scores, abs=1e-3)) for text, scores in answers]


def test_logprobs_stay_with_their_request_in_mixed_traffic(vllm_server):
    assert "public path" not in vllm_server.log, "add this release to TESTED, and run the tests"
    alone = [answer(vllm_server, fields) for fields in MIXED]
    assert answers_in_mixed_traffic(vllm_server) == approx(alone)


@pytest.mark.slow
def test_untested_release_takes_the_public_path_to_the_same_answers(vllm_server, stale_checkpoint):
    with Server(stale_checkpoint, engine="vllm", command=moved.UNTESTED) as untested:
        public = answers_in_mixed_traffic(untested)
        [told] = [line for line in untested.log.splitlines() if "public path" in line]
    assert "vLLM 0.99.0" in told and "public path" not in vllm_server.log
    assert answers_in_mixed_traffic(vllm_server) == approx(public)


def test_vllms_statistics_count_every_token(vllm_server):
    expected = {
        "vllm:generation_tokens_total": 9,
        "vllm:request_generation_tokens_sum": 9,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:time_to_first_token_seconds_count": 1,
    }
    before = {name: vllm_server.metric(name) for name in expected}
    assert texts(vllm_server.complete(max_tokens=9, stream=True, **force(CAT))) == [" cat"] * 9
    assert {name: vllm_server.metric(name) - before[name] for name in expected} == expected


@pytest.mark.slow
def test_stream_interval_takes_effect(tiny_checkpoint):
    with Server(tiny_checkpoint, "--stream-interval", 3, engine="vllm") as server:
        stream = server.complete(max_tokens=9, stream=True, **force(CAT))
        assert texts(stream) == [" cat" * count for count in (1, 3, 3, 2)]
