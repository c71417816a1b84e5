"""An upstream's cache reveals no other key's prompts, and its tokens no hidden reasoning."""

import pytest

from tests.support.keys import ALICE, BOB, CHAT, KEYS, ask
from tests.upstreams.upstream import openai_stream, piece, relay

HI = [{"role": "user", "content": "Hi"}]


def test_upstream_that_takes_a_salt_gets_one_for_each_key(upstream):
    with relay("large", upstream.url, "--upstream", "vllm", *KEYS) as server:

        def salt_sent(key, **fields):
            usage = ask(server, key, HI, **fields)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 4
            return upstream.body["cache_salt"]

        alices = salt_sent(ALICE)
        assert salt_sent(ALICE) == alices
        others = {
            salt_sent(BOB),
            salt_sent(BOB, cache_salt=alices),
            salt_sent(ALICE, cache_salt="a"),
        }
        assert len(others - {alices}) == 3

        explained = ask(server, ALICE, HI, f"{CHAT}/explain", cache_salt="mine")
        assert explained["upstream_request"]["body"]["cache_salt"] == "mine"
        assert explained["parameters"]["cache_salt"] == {"value": "mine", "source": "request"}


@pytest.mark.parametrize("engine", ["remote", "anthropic"])
def test_hits_are_not_reported_from_an_upstream_that_takes_no_salt(upstream, engine):
    with relay("large", upstream.url, *KEYS, engine=engine) as server:
        usage = ask(server, BOB, HI, "/v1/messages", max_tokens=5)["usage"]
    assert "cache_salt" not in upstream.body
    counts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    assert [usage[name] for name in counts] == [7, 0, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_hidden_reasoning_is_not_in_an_upstreams_tokens(upstream, to_vllm, stream):
    scored = {"content": [{"token": "hush", "logprob": -1.0}]}
    reasoning = piece(reasoning="hush", logprobs=scored)
    reasoning["choices"][0]["token_ids"] = [987654]
    upstream.will(openai_stream(reasoning, piece("stop", content="Hello")))
    asked = {"logprobs": True, "return_token_ids": True, "stream": stream}
    reply = to_vllm.post_chat(include_reasoning=False, **asked)
    assert "Hello" in reply.text
    assert "hush" not in reply.text
    assert "987654" not in reply.text
    assert reply.headers["x-endturn-ignored"] == "logprobs, return_token_ids"
