"""With `include_reasoning: false`, no field of a reply spells the reasoning out."""

import pytest

from tests.support.models import CAT, force
from tests.support.reasoning import write_thinker
from tests.support.server import Server, refusal

# The model reasons about cats until its tokens run out, so any cat in the reply is a leak.
HIDDEN = {"include_reasoning": False, "temperature": 0, **force(CAT)}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with Server(write_thinker(tmp_path_factory.mktemp("thinker"))) as server:
        yield server


def has_cats(reply):
    assert reply.status_code == 200, reply.text
    return any(spelling in reply.text for spelling in (" cat", "99,97,116", f"[{CAT}"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("chat/completions", {"logprobs": True, "top_logprobs": 2}, "logprobs, top_logprobs"),
        ("chat/completions", {"return_token_ids": True, "n": 2}, "return_token_ids"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "logprobs"),
        ("messages", {}, None),
    ],
)
def test_reasoning_is_in_no_field(thinker, path, fields, named, stream):
    body = {"input" if path == "responses" else "messages": HI, "stream": stream, **fields}
    body |= {"max_output_tokens" if path == "responses" else "max_tokens": 4, **HIDDEN}
    assert has_cats(thinker.http.post(f"/v1/{path}", json=body | {"include_reasoning": True}))
    reply = thinker.http.post(f"/v1/{path}", json=body)
    assert not has_cats(reply)
    assert reply.headers.get("x-endturn-ignored") == named


def test_stored_response_has_no_reasoning_either(thinker):
    body = {"input": "Hi", "max_output_tokens": 4, "top_logprobs": 1, "store": True, **HIDDEN}
    reply = thinker.http.post("/v1/responses", json=body).json()
    assert not has_cats(thinker.http.get(f"/v1/responses/{reply['id']}"))


def test_answer_and_counts_remain(thinker):
    reply = thinker.chat(thinking_token_budget=2, logprobs=True, **HIDDEN)
    [choice] = reply.choices
    assert (choice.message.content.split()[0], choice.logprobs) == ("cat", None)
    assert reply.usage.completion_tokens == 8
    assert reply.usage.completion_tokens_details.reasoning_tokens >= 2


def test_reply_that_cannot_reason_keeps_its_logprobs(thinker):
    [choice] = thinker.chat(enable_thinking=False, logprobs=True, **HIDDEN).choices
    assert [entry.token for entry in choice.logprobs.content] == [" cat"] * 8


def test_reply_of_token_ids_alone_is_refused(thinker):
    reply = thinker.post_chat(detokenize=False, **HIDDEN)
    assert refusal(reply) == (400, "unsupported_parameter", "detokenize")


def test_completion_says_that_it_cannot_hide_reasoning(thinker):
    reply = thinker.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1, **HIDDEN})
    assert reply.headers["x-endturn-ignored"] == "include_reasoning"
