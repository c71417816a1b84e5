"""A real model behind a proxy that adds one flaw: the check finds that one and invents none."""

import itertools

import httpx
import pytest

from tests.client.command import having, report_on
from tests.client.proxy import Upstream, error, without

PARAMETERS = [
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "seed",
    "top_p",
    "top_k",
    "min_p",
    "n",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "min_tokens",
    "ignore_eos",
    "logprobs",
    "top_logprobs",
    "response_format",
]
# One field for each kind of probe, chosen so that the proxy can mostly answer from its cache.
QUICK = {"top_k", "n", "logit_bias", "stop", "min_tokens", "logprobs"}


@pytest.fixture(scope="module")
def upstream(transformers_server):
    return Upstream(transformers_server.url, transformers_server.model)


def accused(report):
    return having(report, "ignored", "refused")


@pytest.mark.slow
def test_everything_works_on_a_correct_server(upstream):
    report = report_on(upstream, upstream.model)
    assert having(report, "ignored", "refused", "inconclusive") == {}
    assert list(report["parameters"]) == PARAMETERS
    assert report["version"] == 1
    assert report["end_of_turn"]["verdict"] == "ends"
    assert report["unknown_fields"]["verdict"] == "ignored"
    assert report["completion_tokens"] < 1000


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in PARAMETERS],
)
def test_only_the_stripped_field_is_reported_ignored(upstream, name):
    report = report_on(lambda body: upstream(without(body, name)), upstream.model)
    assert accused(report).keys() == {name}, accused(report)
    assert report["parameters"][name]["verdict"] == "ignored"


def test_a_server_stuck_on_greedy_has_only_temperature_reported_ignored(upstream):
    def chat(body):
        return upstream({**body, "temperature": 0, "seed": 1})

    report = report_on(chat, upstream.model)
    assert accused(report).keys() == {"temperature"}
    assert {"seed", "top_p", "top_k", "min_p"} <= having(report, "inconclusive").keys()


@pytest.mark.slow
def test_a_default_top_k_of_one_does_not_hide_temperature(upstream):
    report = report_on(lambda body: upstream({"top_k": 1, **body}), upstream.model)
    assert accused(report) == {}
    assert {"temperature", "seed", "top_k"} <= having(report, "works").keys()


@pytest.mark.slow
def test_a_fixed_seed_is_told_from_greedy_decoding(upstream):
    report = report_on(lambda body: upstream({**body, "seed": 1}), upstream.model)
    assert accused(report).keys() == {"seed"}


@pytest.mark.slow
def test_a_server_that_never_repeats_itself_exactly_has_nothing_reported_ignored(upstream):
    serial = itertools.count()

    def chat(body):
        reply = upstream(body)
        if body.get("stream") or not reply.is_success:
            return reply
        data = reply.json()
        message = data["choices"][0]["message"]
        if data["choices"][0]["finish_reason"] == "length" and "logit_bias" not in body:
            message["content"] += str(next(serial))
        return httpx.Response(200, json=data)

    report = report_on(chat, upstream.model)
    assert accused(report) == {}
    assert "presence_penalty" in having(report, "inconclusive")


@pytest.mark.parametrize(
    ("status", "verdict"),
    [(400, "refused"), (422, "refused"), (429, "inconclusive"), (503, "inconclusive")],
)
def test_a_failed_probe_is_never_called_ignored(upstream, status, verdict):
    def chat(body):
        return (
            error(status, "not now", **{"retry-after": "0"}) if "min_p" in body else upstream(body)
        )

    report = report_on(chat, upstream.model)
    assert having(report, verdict) == {"min_p": f"HTTP {status}: not now"}
    assert having(report, "ignored") == {}


def test_a_passing_rate_limit_is_waited_out(upstream):
    limited = itertools.cycle([True, False])

    def chat(body):
        return error(429, "slow down", **{"retry-after": "0"}) if next(limited) else upstream(body)

    assert list(having(report_on(chat, upstream.model), "works")) == PARAMETERS
