"""What manifests, load balancers and dashboards that were written for `vllm serve` call."""

import gzip
import json

import httpx
import pytest

from tests.http.load import wait_until_idle
from tests.support.server import refusal, wait_until

ENDLESS = {"prompt": "Red fox", "n": 2, "max_tokens": 8000, "ignore_eos": True}
FORMAT = "endpoint-load-metrics-format"


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_ping_needs_no_key(guarded, method):
    assert httpx.request(method, f"{guarded.url}/ping").json() == {"status": "ok"}


def test_generating_probe_passes_on_an_idle_and_on_a_busy_engine(guarded):
    assert guarded.http.get("/health_generate").json() == {"status": "ok"}
    with guarded.open_post("/v1/completions", ENDLESS):
        wait_until(lambda: guarded.metric("endturn_requests_running") == 1, "it runs")
        assert guarded.http.get("/health_generate").json() == {"status": "ok"}
    wait_until_idle(guarded)


@pytest.mark.parametrize("seconds", ["0", "-1", "soon", "nan"])
def test_generating_probe_names_a_bad_timeout(guarded, seconds):
    reply = guarded.http.get("/health_generate", params={"timeout_s": seconds})
    assert refusal(reply) == (400, "invalid_value", "timeout_s")


def test_load_is_the_number_of_running_requests(guarded):
    def report(form):
        return guarded.post_chat({FORMAT: form}).headers["endpoint-load-metrics"]

    wait_until_idle(guarded)
    assert guarded.http.get("/load").json() == {"server_load": 0}
    with guarded.open_post("/v1/completions", ENDLESS):
        wait_until(lambda: guarded.http.get("/load").json() == {"server_load": 1}, "it counts")
        assert report("text").endswith("named_metrics.num_requests_running=2.0")
        figures = json.loads(report("JSON").removeprefix("JSON "))["named_metrics"]
    of_engine = {"kv_cache_usage_perc", "num_requests_waiting"} if guarded.engine == "vllm" else ()
    assert figures.keys() == {"num_requests_running", *of_engine}
    wait_until_idle(guarded)
    assert "endpoint-load-metrics" not in guarded.post_chat().headers
    assert refusal(guarded.post_chat({FORMAT: "BIN"})) == (400, "invalid_value", FORMAT)


@pytest.mark.parametrize(
    ("route", "fields", "answer"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "message"),
        ("/v1/completions", {"prompt": "Red fox"}, "text"),
    ],
)
def test_invocation_gets_the_answer_of_its_own_route(guarded, route, fields, answer):
    body = {"max_tokens": 4, "temperature": 0, **fields}
    packed = {"content": gzip.compress(json.dumps(body).encode())}
    invoked = guarded.http.post("/invocations", headers={"Content-Encoding": "gzip"}, **packed)
    direct = guarded.http.post(route, json=body)
    assert invoked.json()["choices"][0][answer] == direct.json()["choices"][0][answer]
    streamed = guarded.http.post("/invocations", json=body | {"stream": True})
    assert streamed.text.endswith("data: [DONE]\n\n")


def test_invocation_is_refused_as_its_own_route_would(guarded):
    def invoke(headers=None, **body):
        return refusal(guarded.http.post("/invocations", json=body, headers=headers))

    assert invoke(inputs="Hi") == (400, "missing_parameter", None)
    assert invoke(prompt="Hi", temperature=-1) == (400, "invalid_value", "temperature")
    assert invoke(query="Hi", documents=["Hi"]) == (400, "unsupported_route", None)
    adapter = {"X-Amzn-SageMaker-Adapter-Identifier": "sql"}
    assert invoke(adapter, prompt="Hi") == (404, "model_not_found", "model")


def test_model_card_says_where_the_checkpoint_is(guarded):
    [card] = guarded.client.models.list()
    assert card.root == guarded.model


def test_request_moves_the_http_series_and_a_probe_does_not(guarded):
    route = {"handler": "/v1/completions"}
    series = [
        ("http_requests_total", {**route, "method": "POST", "status": "2xx"}),
        ("http_request_duration_seconds_count", {**route, "method": "POST"}),
        ("http_request_size_bytes_sum", route),
        ("http_response_size_bytes_sum", route),
        ("http_requests_total", {"handler": "none", "status": "4xx"}),
        ("http_request_duration_highr_seconds_count", {}),
    ]

    def read():
        return [guarded.metric(name, default=0, **labels) for name, labels in series]

    before = read()
    reply = guarded.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
    for path in ("/nowhere", "/ping", "/load"):
        guarded.http.get(path)
    moved = [after - earlier for after, earlier in zip(read(), before, strict=True)]
    assert moved == [1, 1, len(reply.request.content), len(reply.content), 1, 2]
