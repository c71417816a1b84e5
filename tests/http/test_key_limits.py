"""A named key's models, cap and rate, on one server where each test has a key of its own."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime

import anthropic
import openai
import pytest
import yaml

from tests.support import media, models
from tests.support.server import ENDTURN, Server, refusal, wait_until
from tests.upstreams.upstream import HANG, MockUpstream, answer, piece

RATE = 600
HI = [{"role": "user", "content": "Hi"}]
RATED = "usage", "spent", "claude", "large", "burst", "left", "embeds", "later", "audio"
RATED += "lines", "long", "raised"
LIMITS = {
    "narrow": {"models": ["alias"]},
    "capped": {"max-concurrent-sequences": 2},
    "single": {"max-concurrent-sequences": 1},
    **{name: {"tokens-per-minute": RATE} for name in RATED},
}


@pytest.fixture(scope="module")
def upstream():
    with MockUpstream() as upstream:
        yield upstream
        upstream.shutdown()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return tmp_path_factory.mktemp("team") / "serve.yaml"


@pytest.fixture(scope="module")
def team(tiny_checkpoint, upstream, config):
    keys = {name: {"secrets": [f"{name}-1", f"{name}-2"], **own} for name, own in LIMITS.items()}
    others = [
        {"model": "far", "engine": "remote", "base-url": upstream.url},
        {"model": models.MINILM, "served-model-name": ["embedder", "vec-*"]},
        {"model": models.WHISPER, "served-model-name": "listener"},
    ]
    config.write_text(yaml.dump({"named-api-key": keys, "models": others}))
    flags = "--config", config, "--allowed-origins", "https://app.example"
    flags += "--served-model-name", "tiny", "alias", "any-*"
    with Server(tiny_checkpoint, *flags, command=(ENDTURN,), key="operator") as server:
        yield server


def bearer(name):
    return {"Authorization": f"Bearer {name}-1"}


def sdk(team, name, secret=1):
    return team.client.with_options(api_key=f"{name}-{secret}")


def complete(team, name, prompt=1, max_tokens=1, **fields):
    """Send a prompt of so many tokens, and get exactly `max_tokens` for each choice."""
    body = {"model": "tiny", "prompt": [models.CAT] * prompt, "max_tokens": max_tokens}
    body |= {"ignore_eos": True, **fields}
    return team.http.post("/v1/completions", json=body, headers=bearer(name))


def remaining(team, name, kind="tokens"):
    headers = team.http.get("/v1/models", headers=bearer(name)).headers
    return int(headers[f"x-ratelimit-remaining-{kind}"])


def refilled_since(start):
    return (time.monotonic() - start) * RATE / 60


@contextmanager
def costing(team, name, tokens):
    """Check that the block takes these tokens from a full bucket, however long it runs."""
    start = time.monotonic()
    yield
    assert 0 <= remaining(team, name) - (RATE - tokens) <= refilled_since(start)


@contextmanager
def hanging(team, name, upstream, *first, **fields):
    """Keep a stream open, and then abandon it."""
    upstream.will([piece(role="assistant", content="Hi"), *first, HANG])
    create = sdk(team, name).chat.completions.create
    with closing(create(model="far", **{"messages": HI, **fields}, stream=True)) as stream:
        yield stream


def start_batch(client, bodies, url="/v1/completions"):
    lines = [{"custom_id": str(i), "url": url, "body": body} for i, body in enumerate(bodies)]
    file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h").id


def finished(client, batch_id):
    wait_until(lambda: client.batches.retrieve(batch_id).status == "completed", "it ends", 90)
    return client.batches.retrieve(batch_id)


def test_key_reaches_its_model_by_every_name_and_by_none(team):
    assert [model.id for model in sdk(team, "narrow", 2).models.list()] == ["tiny", "alias"]
    for name in ("tiny", "alias", "any-thing", None):
        assert complete(team, "narrow", model=name).status_code == 200
    assert "x-ratelimit-limit-tokens" not in complete(team, "narrow").headers
    assert len(team.client.models.list().data) == 5


def test_other_models_look_as_if_they_were_not_served(team):
    chat, text = {"messages": HI, "max_tokens": 1}, {"input": "Hi"}
    posts = {
        **dict.fromkeys(("/v1/chat/completions", "/v1/chat/completions/explain"), chat),
        **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens", "/invocations"), chat),
        **dict.fromkeys(("/v1/responses", "/v1/responses/input_tokens", "/v1/embeddings"), text),
        "/v1/completions": {"prompt": "Hi"},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [1]},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
    }
    send, key = team.http.request, bearer("narrow")

    def replies(name):
        form = {"files": {"file": media.tone(1)}, "data": {"model": name}}
        return [
            *(send("POST", p, json=b | {"model": name}, headers=key) for p, b in posts.items()),
            send("POST", "/v1/audio/transcriptions", **form, headers=key),
            send("GET", f"/v1/models/{name}", headers=key),
            send("GET", f"/v1/parameters?model={name}", headers=key),
            send("POST", "/pooling", json=text | {"model": name}, headers=key),
        ]

    unknown = replies("nothing")
    assert all(r.status_code == 404 and "model_not_found" in r.text for r in unknown[:-1])
    for name in ("far", "embedder", "vec-1", "listener"):
        assert [r.text.replace(name, "nothing") for r in replies(name)] == [r.text for r in unknown]
    unnamed = send("POST", "/v1/embeddings", json=text, headers=key)
    assert refusal(unnamed)[:2] == (400, "unsupported_route")
    for reply in (*unknown, unnamed, send("GET", "/openapi.json", headers=key)):
        assert not re.search(r"""["'](far|embedder|listener|vec-\*)["']""", reply.text)


def test_batch_cannot_use_another_model(team):
    client = sdk(team, "narrow")
    bodies = [{"model": name, "prompt": "Hi", "max_tokens": 1} for name in ("tiny", "far")]
    batch = finished(client, start_batch(client, bodies))
    assert (batch.request_counts.completed, batch.request_counts.failed) == (1, 1)
    assert "model_not_found" in client.files.content(batch.error_file_id).text


def test_cap_counts_sequences_and_frees_them_when_a_client_leaves(team, upstream):
    assert refusal(complete(team, "capped", n=3))[:2] == (400, "limit_exceeded")
    with hanging(team, "capped", upstream):
        with pytest.raises(openai.RateLimitError) as caught:
            sdk(team, "capped", 2).completions.create(model="tiny", prompt="Hi", n=2)
        error, headers = caught.value, caught.value.response.headers
        assert (error.code, error.type) == ("rate_limit_exceeded", "requests")
        assert (headers["retry-after"], headers["x-ratelimit-limit-requests"]) == ("1", "2")
        assert headers["x-ratelimit-remaining-requests"] == "1"
        many = sdk(team, "capped").embeddings.create(model="embedder", input=["a"] * 5)
        assert len(many.data) == 5
        assert complete(team, "narrow", n=3).status_code == 200
    wait_until(lambda: remaining(team, "capped", "requests") == 2, "the place is free")
    assert complete(team, "capped", n=2).status_code == 200


def test_rate_is_charged_the_usage_of_every_choice_and_not_max_tokens(team):
    with costing(team, "usage", 100 + 3 * 20 + 201):
        assert complete(team, "usage", 100, 20, n=3).json()["usage"]["total_tokens"] == 160
        ends = models.force(models.END_OF_TURN) | {"ignore_eos": False}
        reply = complete(team, "usage", 200, 100_000, **ends)
        assert reply.json()["usage"]["total_tokens"] == 201
        assert complete(team, "usage", 50, temprature=1).status_code == 400
    assert int(reply.headers["x-ratelimit-remaining-tokens"]) >= RATE - 361


def test_spent_rate_gets_openais_429_on_every_secret(team):
    assert complete(team, "spent", 590).headers["x-ratelimit-limit-tokens"] == str(RATE)
    client = sdk(team, "spent", 2).with_options(default_headers={"Origin": "https://app.example"})
    with pytest.raises(openai.RateLimitError, match=r"try again in \d+\.\d+s") as caught:
        client.completions.create(model="tiny", prompt=[models.CAT] * 590, stream=True)
    error, headers = caught.value, caught.value.response.headers
    assert (error.code, error.type) == ("rate_limit_exceeded", "tokens")
    assert 1 <= int(headers["retry-after"]) <= 60
    assert int(headers["x-ratelimit-remaining-tokens"]) < RATE
    assert re.fullmatch(r"[\d.]+m?s", headers["x-ratelimit-reset-tokens"])
    assert "x-ratelimit-reset-tokens" in headers["access-control-expose-headers"]


def test_messages_get_anthropics_error_and_headers(team):
    client = anthropic.Anthropic(base_url=team.url, api_key="claude-1", max_retries=0)
    body = {"model": "tiny", "messages": [{"role": "user", "content": " cat" * 540}]}
    client.messages.create(**body, max_tokens=1)
    with pytest.raises(anthropic.RateLimitError) as caught:
        client.messages.create(**body, max_tokens=1)
    headers = caught.value.response.headers
    assert caught.value.body["error"]["type"] == "rate_limit_error"
    assert headers["anthropic-ratelimit-tokens-limit"] == str(RATE)
    assert datetime.fromisoformat(headers["anthropic-ratelimit-tokens-reset"]).tzinfo
    assert client.messages.count_tokens(**body).input_tokens > 540


def test_request_that_could_never_fit_gets_a_400_and_costs_nothing(team):
    key, chats = bearer("large"), [[{"role": "user", "content": " cat" * 200}]] * 3
    form = {"files": {"file": media.tone(7)}, "headers": key}
    for reply in (
        complete(team, "large", RATE + 1),
        complete(team, "large", 1, 1000, n=50),
        team.http.post("/v1/embeddings", json={"input": ["cat " * 100] * 7}, headers=key),
        team.http.post("/v1/audio/transcriptions", **form),
        team.http.post(
            "/v1/chat/completions/batch",
            json={"model": "tiny", "messages": chats, "max_tokens": 1},
            headers=key,
        ),
    ):
        assert refusal(reply)[:2] == (400, "limit_exceeded")
        assert "tokens-per-minute" in reply.text
    assert complete(team, "large", RATE).status_code == 200


def test_burst_cannot_spend_the_same_tokens_twice(team):
    start = time.monotonic()
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: complete(team, "burst", 50, 50), range(16)))
    assert {reply.status_code for reply in replies} == {200, 429}
    served = sum(reply.status_code == 200 for reply in replies)
    assert RATE <= served * 100 <= RATE + refilled_since(start)


def test_abandoned_stream_pays_although_its_upstream_reported_nothing(team, upstream):
    start = time.monotonic()
    with hanging(team, "left", upstream, *[piece(content=" cat")] * 500) as stream:
        text = ""
        while text.count("cat") < 500:
            text += next(stream).choices[0].delta.content or ""
    wait_until(lambda: team.metric("endturn_key_requests_total", 0, key="left"), "it has ended")
    assert remaining(team, "left") <= RATE - 500 + refilled_since(start)


def test_embeddings_count(team):
    with costing(team, "embeds", 408):
        reply = sdk(team, "embeds").embeddings.create(model="embedder", input=["cat " * 100] * 4)
        assert reply.usage.total_tokens == 408


def test_background_response_counts(team):
    client, start = sdk(team, "later"), time.monotonic()
    body = {"input": "Hi", "max_output_tokens": 300, "extra_body": {"ignore_eos": True}}
    response_id = client.responses.create(model="tiny", background=True, **body).id
    wait_until(lambda: client.responses.retrieve(response_id).status == "incomplete", "it ends", 90)
    usage = client.responses.retrieve(response_id).usage
    assert usage.output_tokens == 300
    assert remaining(team, "later") <= RATE - usage.total_tokens + refilled_since(start)


def test_seconds_of_audio_count_in_the_rate_the_metrics_and_the_log(team):
    client, start = sdk(team, "audio"), time.monotonic()
    clip = {"data": media.encoded(media.tone(1.5)), "format": "wav"}
    content = [{"type": "input_audio", "input_audio": clip}]
    client.chat.completions.create(model="far", messages=[{"role": "user", "content": content}])
    client.audio.transcriptions.create(model="listener", file=media.tone(4))
    assert remaining(team, "audio") <= RATE - 400 + refilled_since(start)
    assert team.metric("endturn_key_audio_seconds_total", key="audio") == 5.5
    assert team.metric("endturn_audio_seconds_total", model_name="listener") == 4
    assert re.findall(r'"key":"audio".*"audio_seconds":([\d.]+)', team.log) == ["1.5", "4.0"]


def test_batch_waits_for_the_rate_and_leaves_half_of_it_to_live_requests(team):
    client, start = sdk(team, "lines"), time.monotonic()
    body = {"model": "tiny", "prompt": [models.CAT] * 99, "max_tokens": 1}
    batch_id = start_batch(client, [body] * 30)
    wait_until(lambda: client.batches.retrieve(batch_id).request_counts.completed >= 3, "some end")
    assert complete(team, "lines", 280).status_code == 200
    batch = client.batches.retrieve(batch_id)
    assert (batch.status, batch.request_counts.failed) == ("in_progress", 0)
    assert batch.request_counts.completed * 100 <= RATE / 2 + refilled_since(start)
    client.batches.cancel(batch_id)
    wait_until(lambda: client.batches.retrieve(batch_id).status == "cancelled", "it is cancelled")


def test_long_answer_in_a_batch_leaves_no_debt_to_live_requests(team):
    client = sdk(team, "long")
    body = {"model": "tiny", "prompt": "Hi", "max_tokens": RATE, "ignore_eos": True}
    assert finished(client, start_batch(client, [body])).request_counts.completed == 1
    assert complete(team, "long", 280).status_code == 200


def test_batch_waits_for_the_cap_and_keeps_no_live_request_out(team, upstream):
    client, go_on, before = sdk(team, "single"), threading.Event(), len(upstream.received)
    upstream.will([go_on, *answer("/v1/completions")])
    batch_id = start_batch(client, [{"model": "far", "prompt": f"{i}"} for i in range(4)])
    wait_until(lambda: upstream.received[before:], "the first line runs")
    assert complete(team, "single").status_code == 200
    assert len(upstream.received) == before + 1
    go_on.set()
    assert finished(client, batch_id).request_counts.completed == 4


def test_reload_changes_the_limits_at_once_and_keeps_the_usage(team, config):
    def reload(**limits):
        content = yaml.safe_load(config.read_text())
        content["named-api-key"]["raised"] |= limits
        config.write_text(yaml.dump(content))
        return team.http.post("/admin/reload")

    assert complete(team, "raised", 590).status_code == 200
    assert "'tinny' is not served" in reload(models=["tinny"]).text
    assert reload(models=["tiny"]).status_code == 200
    assert complete(team, "raised", model="far").status_code == 404
    assert complete(team, "raised", 590).status_code == 429
    assert reload(**{"tokens-per-minute": 2 * RATE}).status_code == 200
    assert complete(team, "raised", 590).status_code == 200
