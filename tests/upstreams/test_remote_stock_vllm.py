"""Both remote engines in front of one stock vLLM, on a checkpoint with stale configs."""

import sys
from functools import partial

import httpx
import pytest

from endturn.upstreams.openai.profiles import VLLM_PARAMS
from tests.support.effects import EFFECTS
from tests.support.models import VOCAB_SIZE, force
from tests.support.server import refusal, require_vllm
from tests.upstreams.peer import FRANCE, PARIS, peer
from tests.upstreams.upstream import relay

pytestmark = pytest.mark.slow

# These need a tokenizer that adds a BOS, a reasoning model, and fill-in-the-middle tokens.
CHECKED = sorted(VLLM_PARAMS - {"add_special_tokens", "thinking_token_budget", "suffix"})


@pytest.fixture(scope="module")
def stock(stale_checkpoint):
    require_vllm()
    with peer(
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", stale_checkpoint),
        *("--max-model-len", 512, "--enforce-eager", "--dtype", "float32"),
        "--enable-prompt-tokens-details",
        # The anthropic engine has no temperature to send.
        *("--override-generation-config", '{"temperature": 0}'),
    ) as url:
        yield url


@pytest.fixture(scope="module")
def remote(stock, stale_checkpoint):
    with relay(stale_checkpoint, stock, "--upstream", "vllm") as server:
        yield server


@pytest.fixture(scope="module")
def anthropic(stock, stale_checkpoint):
    with relay(stale_checkpoint, stock, engine="anthropic") as server:
        yield server


def test_alone_it_runs_on(stock):
    body = {"messages": [{"role": "user", "content": FRANCE}], "max_tokens": 24}
    [choice] = httpx.post(f"{stock}/v1/chat/completions", json=body, timeout=180).json()["choices"]
    assert choice["message"]["content"].startswith(PARIS)
    assert (choice["message"]["content"] != PARIS, choice["finish_reason"]) == (True, "length")


def test_through_endturn_it_stops(remote):
    [choice] = remote.chat(FRANCE, max_tokens=24).choices
    assert (choice.message.content, choice.finish_reason) == (PARIS, "stop")
    assert choice.stop_reason is None


@pytest.mark.parametrize("name", CHECKED)
def test_forwarded_parameter_has_its_effect(remote, name):
    def ask(prompt="Red fox", **fields):
        return remote.complete(prompt, **fields | {name: EFFECTS[name].value})

    EFFECTS[name].check(ask, remote.complete)


def test_chat_returns_logprobs_and_token_ids(remote):
    reply = remote.chat(FRANCE, max_tokens=2, logprobs=True, top_logprobs=2, return_token_ids=True)
    [choice] = reply.choices
    scored = [(entry.token, len(entry.top_logprobs)) for entry in choice.logprobs.content]
    assert scored == [("The", 2), (" capital", 2)]
    assert (len(reply.prompt_token_ids), len(choice.token_ids)) == (reply.usage.prompt_tokens, 2)


def test_its_refusal_comes_before_the_stream(remote):
    assert refusal(remote.post_chat(stream=True, **force(VOCAB_SIZE)))[0] == 400


@pytest.mark.parametrize("engine", ["remote", "anthropic"])
def test_overflow_is_recognised(request, engine):
    messages = [{"role": "user", "content": "fox " * 900}]
    response = request.getfixturevalue(engine).post_chat(messages=messages, stream=True)
    assert refusal(response)[:2] == (400, "context_length_exceeded")


def test_anthropic_engine_answers_whole_or_streamed(anthropic):
    messages = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": FRANCE}]
    ask = partial(anthropic.chat, messages, temperature=None, max_tokens=24, stop=".")
    [choice] = (whole := ask()).choices
    assert (choice.message.content, choice.finish_reason) == (PARIS[:-1], "stop")
    assert (choice.stop_reason, whole.usage.completion_tokens) == (".", 7)
    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == PARIS[:-1]
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens > 0


def test_anthropic_engine_reports_the_limit(anthropic):
    [choice] = anthropic.chat(FRANCE, temperature=None, max_tokens=2).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital", "length")
