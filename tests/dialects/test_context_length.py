"""Agents compact on a context overflow. Codex and opencode match its code, Claude Code its text."""

import pytest

LONG = " word" * 9000
MESSAGES = {"messages": [{"role": "user", "content": LONG}]}
BODIES = {
    "chat/completions": MESSAGES,
    "completions": {"prompt": LONG},
    "responses": {"input": LONG},
    "messages": MESSAGES,
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_overflow_keeps_its_status_code_and_words(scripted, route, stream):
    response = scripted.http.post(f"/v1/{route}", json=BODIES[route] | {"stream": stream})
    error = response.json()["error"]
    code = error["details"]["error_code"] if route == "messages" else error["code"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert code == "context_length_exceeded"
    assert "prompt is too long" in error["message"]
    assert "maximum context length is 8192 tokens" in error["message"]
