"""The operator's defaults hold beside a request's own values, and never get it refused."""

import json
from itertools import pairwise

import pytest

from tests.support.models import CAT, DOG, copy_smol, edit_json, force
from tests.support.server import Server

THE, CAPITAL, PARIS = 504, 3575, 7042
DEFAULTS = {
    "stop": [" cat"],
    "stop_token_ids": [DOG],
    "bad_token_ids": [PARIS],
    "bad": ["capital of France"],
    "logit_bias": {THE: -100},
    "max_tokens": 2,
    "presence_penalty": 0.5,
}


@pytest.fixture(scope="module")
def operated(tokenizer, tmp_path_factory):
    assert tokenizer.decode([THE, CAPITAL, PARIS]) == "The capital Paris"
    folder = copy_smol(tmp_path_factory.mktemp("operated"))
    edit_json(folder / "generation_config.json", top_k=50, max_new_tokens=9)
    with Server(folder, "--sampling-defaults", json.dumps(DEFAULTS)) as server:
        yield server


@pytest.mark.parametrize(("token", "reason"), [(CAT, " cat"), (DOG, DOG)])
@pytest.mark.parametrize("own", [{"stop": ["END"], "stop_token_ids": [9]}, {"stop": []}])
def test_requests_stops_add_to_the_operators(operated, token, reason, own):
    [choice] = operated.chat(**own, **force(token)).choices
    assert (choice.message.content, choice.stop_reason) == ("", reason)


def test_requests_own_stop_still_works(operated):
    [choice] = operated.chat(stop=["ital"], **force(CAPITAL)).choices
    assert (choice.message.content, choice.stop_reason) == (" cap", "ital")


def test_requests_bans_add_to_the_operators(operated):
    fields = {"bad_token_ids": [9], "bad": ["zebra"], "return_token_ids": True, **force(PARIS)}
    [choice] = operated.chat("What is the capital of France?", **fields).choices
    assert choice.token_ids
    assert {THE, PARIS}.isdisjoint(choice.token_ids)


@pytest.mark.slow
def test_beams_keep_the_operators_bans(operated, transformers_server):
    def beams(server):
        fields = {"beam_width": 2, "n": 2, "return_token_ids": True}
        return server.chat("What is the capital of France?", **fields).choices

    assert beams(transformers_server)[0].message.content == "The capital of France is Paris."
    for choice in beams(operated):
        assert choice.token_ids
        assert {THE, PARIS}.isdisjoint(choice.token_ids)
        assert "capital of France" not in choice.message.content


def test_beams_go_on_when_every_likely_token_is_banned(transformers_server):
    [plain] = transformers_server.complete(max_tokens=1, logprobs=20).choices
    likely = (
        transformers_server.complete(max_tokens=1, logprobs=20, return_tokens_as_token_ids=True)
        .choices[0]
        .logprobs.top_logprobs[0]
    )
    banned = [int(name.removeprefix("token_id:")) for name in likely]
    [greedy] = transformers_server.complete(max_tokens=1, bad_token_ids=banned).choices
    [beam] = transformers_server.complete(max_tokens=1, bad_token_ids=banned, beam_width=2).choices
    assert beam.text == greedy.text != plain.text


def test_beams_repeat_no_ngram(transformers_server):
    def repeats(**fields):
        prompt = "1, 2, 3, 4, 1, 2, 3, 4, 1, 2, 3"
        fields |= {"beam_width": 2, "max_tokens": 4, "return_token_ids": True}
        [choice] = transformers_server.complete(prompt, **fields).choices
        pairs = list(pairwise(choice.prompt_token_ids + choice.token_ids))
        return [i for i in range(len(pairs) - 4, len(pairs)) if pairs[i] in pairs[:i]]

    assert repeats()
    assert not repeats(no_repeat_ngram_size=2)


def test_default_limit_gives_way_to_min_tokens(operated):
    assert operated.chat(max_tokens=None, **force(CAPITAL)).usage.completion_tokens == 2
    assert operated.chat(max_tokens=None, min_tokens=4).usage.completion_tokens == 4


def test_explanation_says_whose_each_value_is(operated):
    body = {"messages": [{"role": "user", "content": "Hi"}], "stop": ["END"], "presence_penalty": 0}
    found = operated.http.post("/v1/chat/completions/explain", json=body).json()["parameters"]
    assert found["top_k"] == {"value": 50, "source": "checkpoint"}
    assert found["max_tokens"] == {"value": 2, "source": "operator"}
    assert found["presence_penalty"] == {"value": 0, "source": "request"}
    assert found["stop"] == {"value": ["END", " cat"], "source": "request and operator"}
