"""Requests as people really type them."""

import json

import pytest

from tests.support.models import CAT, force
from tests.support.server import refusal

BODY = json.dumps({"prompt": "Hi", "max_tokens": 1, **force(CAT)})


@pytest.fixture
def http(transformers_server):
    return transformers_server.http


@pytest.mark.parametrize(
    ("path", "content", "headers"),
    [
        ("/v1/completions/", BODY, {"Content-Type": "application/json"}),
        ("/v1/completions", BODY, {"Content-Type": "application/x-www-form-urlencoded"}),
        ("/v1/completions", f"\ufeff{BODY}\r\n", {}),
        ("/v1/completions", BODY.replace('"max_tokens": 1', '"max_tokens": "1"'), {}),
        ("/v1/completions", BODY.replace('"max_tokens": 1', '"max_tokens": 1.0, "model": ""'), {}),
    ],
)
def test_sloppy_request_gets_the_same_answer(http, path, content, headers):
    reply = http.post(path, content=content, headers=headers)
    assert reply.json()["choices"][0]["text"] == " cat"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "body is missing"),
        ("{'prompt': 'Hi'}", "line 1 column 2"),
        ("[1]", "must be a JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        ('{"prompt": ["x\\ud83e"]}', "prompt[0]: holds half of a UTF-16 surrogate pair"),
    ],
)
def test_broken_json_is_explained(http, content, words):
    reply = http.post("/v1/completions", content=content)
    assert refusal(reply)[:2] == (400, "invalid_json")
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://rebound.example", "Host": "rebound.example"},
    ],
)
def test_foreign_web_page_is_refused(http, headers):
    reply = http.post("/v1/completions", content=BODY, headers=headers)
    assert refusal(reply) == (403, "origin_not_allowed", None)
    assert "access-control-allow-origin" not in reply.headers


def test_our_own_docs_page_may_post(transformers_server, http):
    reply = http.post("/v1/completions", content=BODY, headers={"Origin": transformers_server.url})
    assert reply.status_code == 200


def test_wrong_model_lists_the_right_ones(transformers_server):
    reply = transformers_server.post_chat(model="gpt-4o")
    assert refusal(reply) == (404, "model_not_found", "model")
    assert transformers_server.model in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "nearest"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/chat/completions", "/v1/chat/completions"),
        ("/v1/completion", "/v1/completions"),
    ],
)
def test_wrong_path_names_the_nearest_route(http, path, nearest):
    reply = http.post(path, content=BODY)
    assert reply.status_code == 404
    assert reply.json()["error"]["message"].endswith(f"Did you mean {nearest}?")


@pytest.mark.parametrize("path", ["/api/chat", "/infill", "/v1/moderations", "/v1/threads"])
def test_wrong_path_suggests_no_unrelated_route(http, path):
    message = http.post(path, content=BODY).json()["error"]["message"]
    assert message == f"There is no route {path}. The routes are listed at /docs."


def test_wrong_method_names_the_right_one(http):
    reply = http.get("/v1/completions")
    assert (reply.status_code, "takes POST" in reply.text) == (405, True)


def test_openapi_page_shows_the_real_request_schema(http):
    document = http.get("/openapi.json").json()
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    properties = document["components"]["schemas"][name]["properties"]
    assert {"messages", "max_completion_tokens", "top_p_decay", "user"} <= properties.keys()
    assert properties["temperature"]["maximum"] == 2
    assert "/openapi.json" in http.get("/docs").text


def test_health_and_version(http):
    from endturn import __version__

    assert [http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert http.get("/version").json()["version"] == __version__


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/chat/completions/explain"])
def test_session_and_rank_are_named_on_an_engine_that_has_neither(http, route):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "session_id": "talk"}
    headers = {"X-Session-Id": "talk", "X-Data-Parallel-Rank": "0"}
    reply = http.post(route, json=body, headers=headers | {"X-Endturn-On-Unsupported": "error"})
    named = "session_id, X-Data-Parallel-Rank, X-Session-Id"
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, named)
