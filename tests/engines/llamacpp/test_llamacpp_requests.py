"""A request means on llama.cpp what it means on the other engines."""

import json
from collections import Counter

import openai
import pytest
import torch

from endturn.backends.local import supported_over
from endturn.engines.transformers.engine import PARAMS
from tests.support.effects import EFFECTS, check_effect, supported
from tests.support.field_cases import check_field_cases
from tests.support.models import CAT, DOG, END_OF_TEXT, END_OF_TURN, force
from tests.support.server import Server
from tests.support.shared import needs_shared
from tests.support.tools import find_tool

OWL = "\N{OWL}"


@pytest.fixture
def server(llamacpp_server):
    return llamacpp_server


def token_ids(server, *prompt, **fields):
    return server.complete(*prompt, return_token_ids=True, **fields).choices[0].token_ids


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["stopping", "requests", "stale-checkpoint"])
def test_field_cases_hold(server, name):
    check_field_cases(server, name)


def test_seed_repeats_an_answer_whether_or_not_its_prompt_was_cached(server):
    hot = {"temperature": 2, "max_tokens": 24, "seed": 11}
    prompt = "Nobody has asked before about the lighthouse keeper, who"
    assert token_ids(server, prompt, **hot) == token_ids(server, prompt, **hot)


# That parameter needs a tokenizer that adds tokens, and is tested on a SentencePiece file.
@pytest.mark.parametrize("name", sorted(EFFECTS.keys() - {"add_special_tokens"}))
def test_parameter_takes_effect_or_is_refused(server, name):
    check_effect(server, name)


def test_it_lacks_only_three_parameters_that_the_transformers_engine_has(server):
    # This model does not reason, and has no fill-in-the-middle tokens.
    possible = supported_over(PARAMS) - {
        "thinking_token_budget",
        "suffix",
    }
    assert possible - supported(server) == {"cache_salt", "logprob_token_ids", "prompt_logprobs"}


def test_stale_file_stops_on_the_templates_token(server):
    [choice] = server.chat("What is the capital of France?", max_tokens=40).choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )


def test_chat_prompt_has_the_original_tokenizers_ids(server, tokenizer):
    messages = [{"role": "user", "content": f"Add 12 and 3.50 {OWL}"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert server.chat(messages, max_tokens=1, return_token_ids=True).prompt_token_ids == expected


@pytest.mark.parametrize("end", [END_OF_TEXT, END_OF_TURN])
def test_ignore_eos_runs_past_an_end_token_without_banning_it(server, end):
    assert token_ids(server, ignore_eos=True, max_tokens=3, **force(end)) == [end] * 3


@pytest.mark.parametrize("piece", [0, -1], ids=["first byte", "last byte"])
def test_tokens_that_are_not_whole_characters_all_arrive(server, tokenizer, piece):
    token = tokenizer.encode(OWL)[piece]
    reply = server.complete(max_tokens=3, logprobs=0, return_token_ids=True, **force(token))
    assert reply.choices[0].token_ids == [token] * 3
    assert len(reply.choices[0].logprobs.token_logprobs) == 3


def test_logprobs_are_the_raw_models(server, reference, tokenizer):
    logprobs = reference(torch.tensor([tokenizer.encode("Red fox")])).logits[0, -1].log_softmax(0)
    reply = server.complete(max_tokens=1, logprobs=2, temperature=0.5, top_k=3, **force(CAT))
    [top] = reply.choices[0].logprobs.top_logprobs
    expected = {tokenizer.decode(i): float(logprobs[i]) for i in [*logprobs.topk(2).indices, CAT]}
    assert top == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    "penalties",
    [
        {"frequency_penalty": 1.5},
        {"presence_penalty": 2},
        {"frequency_penalty": 0.5, "presence_penalty": 1},
        {"repetition_penalty": 1.5},
    ],
    ids=" ".join,
)
def test_penalties_follow_our_windows(server, reference, tokenizer, penalties):
    # The first word lies beyond llama.cpp's usual window of 64 tokens.
    prompt = tokenizer.encode(" dog" + " and" * 64 + " cat cat cat cat")
    bias = {CAT: 12, DOG: 15}
    answer = token_ids(server, prompt, max_tokens=8, logit_bias=bias, **penalties)
    rows = reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    expected = []
    for i, row in enumerate(rows):
        row[list(bias)] += torch.tensor(list(bias.values()))
        seen, scale = prompt + answer[:i], penalties.get("repetition_penalty", 1)
        row[seen] = torch.where(row[seen] > 0, row[seen] / scale, row[seen] * scale)
        for token, count in Counter(answer[:i]).items():
            row[token] -= count * penalties.get("frequency_penalty", 0)
            row[token] -= penalties.get("presence_penalty", 0)
        expected.append(int(row.argmax()))
    assert answer == expected


def test_llama_cpps_own_truncation_is_off(server, reference, tokenizer):
    best = reference(torch.tensor([tokenizer.encode("The")])).logits[0, -1].topk(40).indices
    reply = server.complete("The", temperature=1, max_tokens=1, n=8, seed=0, return_token_ids=True)
    assert {choice.token_ids[0] for choice in reply.choices} - set(best.tolist())


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"presence_penalty": 1, "repetition_penalty": 1.1}, "presence_penalty"),
        ({"frequency_penalty": 1, "repetition_penalty": 1.1}, "frequency_penalty"),
        ({"echo": True, "logprobs": 1}, "echo"),
    ],
)
def test_combination_that_it_cannot_apply_is_refused(server, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        server.complete(**fields)
    assert (refused.value.code, refused.value.param) == ("unsupported_parameter", param)
    body = {"prompt": "Red fox", "max_tokens": 1, **fields}
    warn = {"X-Endturn-On-Unsupported": "warn"}
    served = server.http.post("/v1/completions", json=body, headers=warn)
    assert (served.status_code, served.headers["x-endturn-ignored"]) == (200, param)


@pytest.mark.slow
def test_default_gives_way_to_a_penalty_that_it_cannot_go_with(tiny_gguf):
    flags = ["--llama-server", find_tool("llama-server")]
    flags += ["--sampling-defaults", '{"repetition_penalty": 1.1}']
    with Server(tiny_gguf, *flags, engine="llamacpp") as server:
        reply = server.post_chat(frequency_penalty=1)
    assert (reply.status_code, reply.headers.get("x-endturn-ignored")) == (200, None)


def test_schema_is_enforced(server):
    properties = {"bird": {"enum": [OWL]}, "can_fly": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    [choice] = server.complete(structured_outputs={"json": schema}, max_tokens=80).choices
    answer = json.loads(choice.text)
    assert (answer["bird"], type(answer["can_fly"]), choice.finish_reason) == (OWL, bool, "stop")


def test_constraint_that_the_bans_make_impossible_is_an_error(server, tokenizer):
    with pytest.raises(openai.BadRequestError) as refused:
        server.complete(structured_outputs={"choice": ["7"]}, bad_token_ids=tokenizer.encode("7"))
    assert refused.value.code == "no_legal_token"
