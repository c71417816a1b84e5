"""Metrics and the log."""

import json

from tests.http.conftest import KEY
from tests.support.models import CAT, force
from tests.support.server import wait_until


def test_one_request_moves_each_series_by_its_share(guarded):
    expected = {
        ("endturn_prompt_tokens_total",): 2,
        ("endturn_generated_tokens_total",): 6,
        ("endturn_time_to_first_token_seconds_count",): 1,
        ("endturn_finish_reasons_total", ("reason", "length")): 2,
        ("endturn_requests_total", ("route", "/v1/completions"), ("status", "200")): 1,
        ("endturn_requests_refused_total", ("code", "unsupported_parameter")): 1,
        ("endturn_parameters_refused_total", ("parameter", "pad_id")): 1,
        ("endturn_parameters_ignored_total", ("parameter", "made_up_switch")): 1,
    }

    def read():
        return {key: guarded.metric(key[0], default=0, **dict(key[1:])) for key in expected}

    before = read()
    guarded.complete(n=2, max_tokens=3, made_up_switch=False, **force(CAT))
    guarded.post_chat(pad_id=0)
    assert {key: value - before[key] for key, value in read().items()} == expected
    assert guarded.metric("endturn_inter_token_seconds_count") > 0
    generated = guarded.metric("vllm:generation_tokens_total", default=0)
    assert (generated > 0) == (guarded.engine == "vllm")


def test_prompt_tokens_are_counted_as_computed_unless_they_are_cached(guarded):
    def computed_and_cached():
        before = guarded.metric("endturn_prompt_tokens_computed_total")
        usage = guarded.complete([CAT] * 300, max_tokens=1, cache_salt="counted").usage
        after = guarded.metric("endturn_prompt_tokens_computed_total")
        return after - before, usage.prompt_tokens_details.cached_tokens

    assert computed_and_cached() == (300, 0)
    computed, cached = computed_and_cached()
    assert computed == 300 - cached < 300


def test_callers_text_never_becomes_a_label(guarded):
    guarded.post_chat(**{"zzsecret, no field's name": 1})
    guarded.http.get("/zzsecret")
    guarded.http.get("/v1/models/zzsecret")
    assert "zzsecret" not in guarded.http.get("/metrics").text


def test_each_request_has_an_id_and_one_log_line_without_prompt_or_key(guarded):
    messages = [{"role": "user", "content": "my private words"}]
    reply = guarded.post_chat(headers={"X-Request-Id": "trace-7"}, messages=messages, stream=True)
    assert reply.headers["x-request-id"] == "trace-7"
    lines = wait_until(
        lambda: [x for x in guarded.log.splitlines() if "trace-7" in x], "it is logged"
    )
    [entry] = map(json.loads, lines)
    assert (entry["status"], entry["path"], entry["completion_tokens"]) == (
        200,
        "/v1/chat/completions",
        1,
    )
    assert 0 <= entry["cached_tokens"] < entry["prompt_tokens"] and "rank" not in entry
    assert "private words" not in guarded.log and KEY not in guarded.log
    refused = guarded.post_chat(headers={"X-Request-Id": 'a "b"'}, n=0)
    assert refused.headers["x-request-id"].isalnum()
