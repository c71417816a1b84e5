"""A stream that waits says so, in a way that its clients accept."""

import json
import threading

import anthropic
import openai
import pytest

from tests.support.server import refusal
from tests.upstreams.upstream import Status, answer, relay

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "chat/completions": ({"messages": HI}, ": keep-alive"),
    "completions": ({"prompt": "Hi"}, ": keep-alive"),
    "responses": ({"input": "Hi"}, "event: response.in_progress"),
    "messages": ({"messages": HI}, "event: ping"),
}


@pytest.fixture(scope="module")
def talkative(mock):
    with relay("large", mock.url, "--sse-keep-alive-interval", 0.1) as server:
        yield server


def stall(upstream, route="chat/completions", after=0):
    events, go_on = answer(route), threading.Event()
    upstream.will([*events[:after], go_on, *events[after:]])
    return go_on


@pytest.mark.parametrize("after", [0, 2], ids=["before the first token", "between tokens"])
@pytest.mark.parametrize("route", ROUTES)
def test_waiting_stream_repeats_a_keep_alive(talkative, upstream, route, after):
    body, keep_alive = ROUTES[route]
    go_on = stall(upstream, "completions" if "prompt" in body else "chat/completions", after)
    lines = []
    with talkative.http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            lines.append(line)
            if lines.count(keep_alive) == 3:
                go_on.set()
    assert go_on.is_set()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    if route == "responses":
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    if first := {"responses": "response.created", "messages": "message_start"}.get(route):
        assert [i for i, event in enumerate(events) if event["type"] == first] == [0]


def test_sdks_put_the_answer_together_all_the_same(talkative, upstream):
    go_on = stall(upstream)
    with talkative.client.responses.stream(model="large", input="Hi") as stream:
        go_on.set()
        assert stream.get_final_response().output_text == "Hello"
    go_on = stall(upstream)
    with talkative.client.chat.completions.stream(model="large", messages=HI) as stream:
        go_on.set()
        assert stream.get_final_completion().choices[0].message.content == "Hello"
    go_on = stall(upstream)
    sdk = anthropic.Anthropic(base_url=talkative.url, api_key="none").messages
    with sdk.stream(model="large", messages=HI, max_tokens=9) as stream:
        go_on.set()
        message = stream.get_final_message()
    usage = message.usage
    assert (message.content[0].text, usage.input_tokens, usage.cache_read_input_tokens) == (
        "Hello",
        3,
        4,
    )


def test_late_refusal_is_an_event_with_the_same_code(talkative, upstream):
    go_on = threading.Event()
    upstream.will([go_on, {"error": {"message": "prompt is too long", "code": 400}}])
    stream = talkative.chat(stream=True)
    go_on.set()
    with pytest.raises(openai.APIError, match="prompt is too long") as refused:
        list(stream)
    assert refused.value.code == "context_length_exceeded"


def test_reply_that_is_not_streamed_keeps_its_status(talkative, upstream):
    upstream.will(Status(429, headers={"retry-after": "0.3"}), Status(400))
    assert refusal(talkative.post_chat())[:2] == (400, "upstream_refused")
