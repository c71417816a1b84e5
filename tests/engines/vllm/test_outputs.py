"""Most tokens go past vLLM's output processor, whose other work must still be done."""

import pytest

from tests.support.models import CAT, force
from tests.support.server import Server


def texts(stream):
    return [chunk.choices[0].text for chunk in stream]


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
