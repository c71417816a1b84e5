"""A request's logprobs are counted before any is computed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.core.errors import RequestError
from endturn.core.params import GenerationParams
from endturn.generation.prepare.logprob_limit import check_logprobs
from endturn.launch.options import ModelOptions
from tests.support.models import CAT
from tests.support.server import refusal

LIMIT = ModelOptions().max_logprobs_per_request


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 128, "max_tokens": 8000, "logprobs": 20}, "logprobs"),
        ({"n": 128, "max_tokens": -1, "logprobs": 20}, "logprobs"),
        ({"n": 128, "max_tokens": 8000, "logprobs": 20, "stream": True}, "logprobs"),
        ({"best_of": 128, "max_tokens": 8000, "logprobs": 20}, "logprobs"),
        ({"prompt": ["Hi"] * 64, "max_tokens": 8000, "logprobs": 20}, "logprobs"),
        ({"prompt": ["Hi"] * 64, "max_tokens": 8000, "beam_width": 10}, "max_tokens"),
        ({"prompt": [CAT] * 8000, "n": 8, "prompt_logprobs": 20}, "prompt_logprobs"),
        ({"prompt": [CAT] * 8000, "n": 8, "echo": True, "logprobs": 20}, "echo"),
    ],
)
def test_too_many_are_refused_with_the_flag(transformers_server, fields, param):
    reply = transformers_server.http.post("/v1/completions", json={"prompt": "Hi", **fields})
    assert refusal(reply) == (400, "limit_exceeded", param)
    assert "--max-logprobs-per-request" in reply.text


@pytest.mark.parametrize(
    "fields",
    [{"top_logprobs": 20}, {"n": 16, "top_logprobs": 5}, {"n": 64, "max_tokens": 32_000}],
)
def test_usual_requests_fit_on_a_long_context(fields):
    params = GenerationParams(logprobs=True, **fields)
    assert check_logprobs(params, [1000], 2**20, LIMIT) >= 2**15


@given(
    st.integers(1, 128),
    st.integers(0, 20),
    st.integers(-1, 10**5),
    st.lists(st.integers(1, 4000), min_size=1, max_size=4),
    st.integers(4001, 2**20),
)
def test_no_reply_that_is_let_through_can_pass_the_limit(n, top, max_tokens, lengths, context):
    params = GenerationParams(n=n, logprobs=True, top_logprobs=top, max_tokens=max_tokens)
    try:
        longest = check_logprobs(params, lengths, context, LIMIT)
    except RequestError:
        return
    if max_tokens >= 0:
        longest = min(longest, max_tokens)
    assert sum(min(longest, context - length) for length in lengths) * n * (top + 1) <= LIMIT
