"""What callers see when the upstream refuses, fails, stalls or is gone."""

import base64
import email.utils
import time
from contextlib import ExitStack

import openai
import pytest

from tests.support.server import refusal, wait_until
from tests.upstreams.upstream import BREAK, HANG, KEY, Status, answer, relay

NOW = {"retry-after": "0"}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
STREAMED = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
PASSWORD = "hunter/2"


@pytest.fixture(params=["openai", "anthropic"])
def server(request):
    return request.getfixturevalue(f"to_{request.param}")


@pytest.fixture
def begun(server):
    """The start of an answer, with some text in it."""
    return answer("messages" if server.engine == "anthropic" else "chat/completions")[:4]


@pytest.fixture(scope="module")
def impatient(mock):
    url = mock.url.replace("//", "//me:hunter%2F2@")
    flags = ("--upstream-timeout", 2, "--upstream-retries", 0, "--stall-timeout", 0.5)
    with relay("large", url, *flags, "--log-level", "debug") as server:
        yield server


@pytest.mark.parametrize(
    "failure", [*(Status(code, headers=NOW) for code in (429, 500, 529)), [BREAK], [OVERLOADED]]
)
def test_passing_failure_is_retried(server, upstream, failure):
    upstream.will(failure)
    assert server.post_chat().json()["choices"][0]["message"]["content"] == "Hello"
    first, second = upstream.received
    assert first.body == second.body


@pytest.mark.parametrize(
    ("theirs", "ours", "code"), [(429, 429, "upstream_rate_limited"), (503, 502, "upstream_error")]
)
def test_retries_are_bounded(server, upstream, theirs, ours, code):
    upstream.will(*[Status(theirs, headers=NOW)] * 5)
    assert (refusal(server.post_chat()), len(upstream.received)) == ((ours, code, None), 3)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"retry-after": "0.7"}, 0.7), ({"retry-after": "99", "retry-after-ms": "200"}, 0.2)],
)
def test_retry_waits_as_long_as_it_is_told(to_openai, upstream, headers, seconds):
    upstream.will(Status(429, headers=headers))
    assert to_openai.post_chat().status_code == 200
    assert f"Retrying in {seconds} s" in to_openai.log


@pytest.mark.parametrize(("status", "advice", "attempts"), [(503, "false", 1), (404, "true", 2)])
def test_upstream_can_say_whether_to_retry(to_openai, upstream, status, advice, attempts):
    upstream.will(Status(status, headers=NOW | {"x-should-retry": advice}))
    to_openai.post_chat()
    assert len(upstream.received) == attempts


@pytest.mark.parametrize("as_date", [False, True])
def test_long_wait_is_left_to_the_caller(to_openai, upstream, as_date):
    wait = email.utils.formatdate(time.time() + 3600, usegmt=True) if as_date else "3600"
    upstream.will(Status(429, headers={"retry-after": wait}))
    assert (to_openai.post_chat().status_code, len(upstream.received)) == (429, 1)


@pytest.mark.parametrize("status", [401, 403, 404, 307, 200])
def test_our_own_setup_is_not_the_callers_fault(server, upstream, status):
    upstream.will(Status(status))
    assert refusal(server.post_chat()) == (502, "upstream_error", None)
    assert len(upstream.received) == 1


@pytest.mark.parametrize(
    "failure",
    [
        Status(400, "Too many.", details={"param": "max_completion_tokens"}),
        [{"error": {"message": "Too many.", "param": "max_completion_tokens", "code": 400}}],
    ],
)
def test_refusal_comes_before_the_stream(to_openai, upstream, failure):
    upstream.will(failure)
    response = to_openai.post_chat(stream=True)
    assert refusal(response) == (400, "upstream_refused", "max_tokens")
    assert "Too many." in response.text and len(upstream.received) == 1


@pytest.mark.parametrize(
    "failure",
    [
        Status(400, details={"code": "context_length_exceeded"}),
        Status(400, details={"type": "exceed_context_size_error"}),
        Status(400, "This model's maximum context length is 2048 tokens."),
        Status(400, "prompt is too long: 9 tokens > 8 maximum"),
    ],
)
def test_overflow_reads_as_it_does_on_a_local_engine(server, upstream, failure):
    upstream.will(failure)
    response = server.post_chat()
    assert refusal(response)[:2] == (400, "context_length_exceeded")
    assert "prompt is too long" in response.text


@pytest.mark.parametrize(
    "ending",
    [[BREAK], [], ["[DONE]"], [OVERLOADED], ["{not json"], [{"choices": 3}]],
    ids=["broken", "ended", "done", "error", "garbled", "misshapen"],
)
def test_failure_after_output_is_an_error_and_is_not_retried(server, upstream, begun, ending):
    upstream.will(begun + ending, begun + ending)
    stream = server.chat(temperature=None, stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "H"]
    with pytest.raises(openai.APIError, match="upstream"):
        list(stream)
    assert refusal(server.post_chat()) == (502, "upstream_error", None)
    assert len(upstream.received) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("events", [0, 4])
def test_disconnect_closes_the_upstream_request(server, upstream, begun, events, stream):
    upstream.will([*begun[:events], HANG])
    with server.open_post("/v1/chat/completions", STREAMED | {"stream": stream}):
        [received] = wait_until(lambda: upstream.received, "the upstream is asked")
    assert received.abandoned.wait(30)


def test_requests_do_not_queue_for_a_connection(to_openai, upstream):
    upstream.will(*[[HANG]] * 110)
    with ExitStack() as stack:
        for _ in range(110):
            stack.enter_context(to_openai.open_post("/v1/chat/completions", STREAMED))
        wait_until(lambda: len(upstream.received) == 110, "all have reached the upstream")
    assert all(received.abandoned.wait(30) for received in upstream.received)


def test_silence_fails_the_request_and_not_the_server(impatient, upstream):
    upstream.will([HANG])
    assert refusal(impatient.post_chat()) == (504, "upstream_timeout", None)
    assert impatient.http.get("/health").status_code == 200


@pytest.mark.parametrize("status", [400, 401, 429, 500, None])
def test_secrets_reach_neither_the_caller_nor_the_log(impatient, upstream, status):
    login = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    said = f"Got {KEY}, {PASSWORD} and {login}."
    error = {"message": said, "param": KEY}
    upstream.will(Status(status, said, details=error) if status else [{"error": error}])
    response = impatient.post_chat()
    assert upstream.received[0].headers["authorization"] == f"Basic {login}"
    assert response.status_code >= 400
    assert not [secret for secret in (KEY, "hunter", login) if secret in response.text]
    assert not [secret for secret in (KEY, "hunter", login) if secret in impatient.log]


@pytest.mark.parametrize("stream", [False, True])
def test_budget_that_vllm_refuses_is_dropped_and_named(to_vllm, upstream, stream):
    upstream.will(Status(400, "thinking_token_budget is set but reasoning_config is not."))
    response = to_vllm.post_chat(thinking_token_budget=5, stream=stream)
    assert response.headers["x-endturn-ignored"] == "thinking_token_budget"
    assert [each.body.get("thinking_token_budget") for each in upstream.received] == [5, None]
