"""Keys and origins."""

import re
from types import SimpleNamespace

import httpx
import pytest

from endturn.http.app import create_app
from endturn.http.settings import ServerSettings
from tests.http.conftest import KEY


def route_table():
    state = SimpleNamespace(settings=ServerSettings(), models=())
    return [
        (method, re.sub(r"\{.*\}", "m", route.path))
        for route in create_app(state).routes
        for method in route.methods
    ]


def test_only_the_probes_and_static_pages_answer_without_the_key(guarded):
    routes = route_table()
    assert {("GET", "/metrics"), ("GET", "/docs"), ("POST", "/v1/messages")} <= set(routes)
    with httpx.Client(base_url=guarded.url) as anonymous:
        answered = {
            path.rstrip("/")
            for method, route in routes
            for path in (route, f"{route}/")
            if anonymous.request(method, path).status_code != 401
        }
    assert answered == {
        "/health",
        "/ready",
        "/ping",
        "",
        "/docs/swagger-ui.css",
        "/docs/swagger-ui-bundle.js",
    }


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": "sk-second-key"}, 200),
        ({"Authorization": "Bearer placeholder", "x-api-key": KEY}, 200),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"x-api-key": "é".encode()}, 401),
    ],
)
def test_key_is_taken_from_either_header(guarded, headers, status):
    assert httpx.get(f"{guarded.url}/v1/models", headers=headers).status_code == status


def test_only_listed_origins_pass_cors(guarded):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = httpx.options(f"{guarded.url}/v1/chat/completions", headers=headers)
        return reply.headers.get("access-control-allow-origin")

    assert (preflight("https://app.example"), preflight("https://other.example")) == (
        "https://app.example",
        None,
    )
    reply = guarded.post_chat(headers={"Origin": "https://app.example"}, stream=True)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
        200,
        "https://app.example",
    )
    assert guarded.post_chat(headers={"Origin": "https://other.example"}).status_code == 403
