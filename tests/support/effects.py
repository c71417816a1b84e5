"""For each parameter: a value, and a check of its effect on a real model's output."""

import secrets
from dataclasses import dataclass

import pytest

from tests.support.models import CAT, DOG, END_OF_TURN, START_OF_TURN, force
from tests.support.server import refusal

STORY = "Once upon a time"
HOT = {"prompt": STORY, "temperature": 2, "seed": 1}
WORDS = list(range(2600, 2664))
BEAMS = {"prompt": "My favourite", "beam_width": 3, "n": 3, "max_tokens": 5}
TO_A_FULL_STOP = {"prompt": "Thank you", "beam_width": 2, "stop": [".", ","], "max_tokens": 6}


@dataclass(frozen=True)
class Effect:
    value: object
    """A value of the parameter that asks for something."""
    check: object = None
    """Takes `ask`, which sends a text completion with the parameter, and `plain`, without."""


def text(reply):
    return reply.choices[0].text


def texts(reply):
    return [choice.text for choice in reply.choices]


def changes_text(**base):
    def check(ask, plain):
        assert texts(ask(**base)) != texts(plain(**base))

    return check


def gives(expected, **base):
    def check(ask, plain):
        assert text(ask(**base)) == expected != text(plain(**base))

    return check


def makes_greedy(ask, plain):
    assert text(ask(**HOT)) == text(plain(STORY)) != text(plain(**HOT))


def counts(tokens, **base):
    def check(ask, plain):
        assert (
            ask(**base).usage.completion_tokens == tokens != plain(**base).usage.completion_tokens
        )

    return check


def check_seed(ask, plain):
    first, again = (text(ask(STORY, temperature=2)) for _ in range(2))
    assert first == again != text(plain(STORY, temperature=2, seed=12))


def check_decay(ask, plain):
    # The first token is free. From then on the nucleus is a single token.
    [choice] = ask(**HOT, logprobs=1).choices
    ranked_first = [len(top) == 1 for top in choice.logprobs.top_logprobs]
    assert ranked_first[0] is False and all(ranked_first[1:])


def check_reset(ask, plain):
    # Every allowed token resets the nucleus, so it never narrows.
    base = {**HOT, "allowed_token_ids": WORDS, "max_tokens": 6}
    decaying = {**base, "top_p_decay": 1e-6}
    assert text(ask(**decaying)) == text(plain(**base)) != text(plain(**decaying))


def check_ngrams(ask, plain):
    words = text(ask("cat", logit_bias={CAT: 100, DOG: 60}, max_tokens=4)).split()
    assert words == ["cat", "cat", "dog", "cat"]


def check_bad_words(ask, plain):
    prompt = "The Statue of Liberty stands in"
    assert (" New York" in text(plain(prompt)), " New York" in text(ask(prompt))) == (True, False)


def check_n(ask, plain):
    singly = [text(plain(**HOT | {"seed": seed})) for seed in (1, 2)]
    assert texts(ask(**HOT)) == singly and singly[0] != singly[1]


def check_best_of(ask, plain):
    def mean(choice):
        return sum(choice.logprobs.token_logprobs) / len(choice.logprobs.token_logprobs)

    sampled = plain(**HOT, n=4, logprobs=0).choices
    assert texts(ask(**HOT, n=2)) == [c.text for c in sorted(sampled, key=mean, reverse=True)[:2]]


def check_beams(ask, plain):
    beams, greedy = (send("My favourite", n=3, max_tokens=4) for send in (ask, plain))
    assert (len(set(texts(beams))), len(set(texts(greedy)))) == (3, 1)


def check_special_tokens(ask, plain):
    with_bos, without = (f(return_token_ids=True).choices[0].prompt_token_ids for f in (plain, ask))
    assert with_bos == [START_OF_TURN, *without]


def check_truncation(ask, plain):
    whole, cut = (f("Red fox 1, 2, 3,", return_token_ids=True).choices[0] for f in (plain, ask))
    assert cut.prompt_token_ids == whole.prompt_token_ids[-3:]


def check_truncation_side(ask, plain):
    fields = {"prompt": [7, 8, 9], "truncate_prompt_tokens": 2, "return_token_ids": True}
    kept = [f(**fields, max_tokens=1).choices[0].prompt_token_ids for f in (ask, plain)]
    assert kept == [[7, 8], [8, 9]]


def check_tokens_as_ids(ask, plain):
    logprobs = ask(max_tokens=1, logprobs=1, **force(CAT)).choices[0].logprobs
    assert logprobs.tokens == [f"token_id:{CAT}"]
    assert all(label.startswith("token_id:") for label in logprobs.top_logprobs[0])


def changes_nothing(ask, plain):
    """Without a plugin, that is. tests/engines/vllm/test_deployment.py has one."""
    assert text(ask(max_tokens=2)) == text(plain(max_tokens=2))


def needs_flag(ask, plain):
    pytest.fail("This server lacks the flag that the parameter needs.")


def check_cache_salt(ask, plain):
    def cached(send):
        return send(prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    prompt = f"{secrets.token_hex()} " + "fox " * 140
    cached(plain)
    assert (cached(plain) >= 128, cached(ask), cached(ask) >= 128) == (True, 0, True)


def check_detokenize(ask, plain):
    [choice] = ask(max_tokens=2, **force(CAT)).choices
    assert (choice.text, choice.token_ids) == ("", [CAT, CAT])


def check_logprobs(ask, plain):
    assert ask(max_tokens=2, **force(CAT)).choices[0].logprobs.tokens == [" cat", " cat"]
    assert plain(max_tokens=1).choices[0].logprobs is None


def check_top_logprobs(ask, plain):
    assert len(ask(max_tokens=1, logprobs=True).choices[0].logprobs.top_logprobs[0]) == 3


def check_prompt_logprobs(ask, plain):
    first, second = ask(max_tokens=1).choices[0].prompt_logprobs
    assert (first, [entry["rank"] for entry in second.values()][-2:]) == (None, [1, 2])


def check_scored_ids(ask, plain):
    [top] = ask(max_tokens=1, logprobs=1, **force(START_OF_TURN)).choices[0].logprobs.top_logprobs
    [dog] = plain(max_tokens=1, logprobs=0, **force(DOG)).choices[0].logprobs.token_logprobs
    assert top.keys() == {"<|im_start|>", " cat", " dog"}
    assert top[" dog"] == pytest.approx(dog, abs=0.2)


def check_prompt_text(ask, plain):
    assert ask([START_OF_TURN, CAT], max_tokens=1).choices[0].prompt_text == "<|im_start|> cat"


def check_token_ids(ask, plain):
    [choice] = ask([7, 8], max_tokens=1, **force(CAT)).choices
    assert (choice.prompt_token_ids, choice.token_ids) == ([7, 8], [CAT])


def check_timings(ask, plain):
    timings = ask(max_tokens=2, **force(CAT)).choices[0].perf_metrics
    assert 0 < timings["time_to_first_token_s"] <= timings["total_time_s"]


def needs_thoughts(ask, plain):
    pytest.fail("This model does not think. tests/generation/run/test_reasoning_budget.py has one.")


def is_refused(ask, plain):
    pytest.fail("No engine should claim to support this parameter.")


TWO_CATS = {"max_tokens": 2, **force(CAT)}
SPECIALS = {"max_tokens": 2, **force(START_OF_TURN)}
COUNTING = {"prompt": "cat cat cat cat cat cat", "max_tokens": 24}

EFFECTS = {
    "suffix": Effect(" over the dog.", changes_text()),
    "max_tokens": Effect(3, counts(3, **force(CAT))),
    "min_tokens": Effect(4, counts(5, **force(END_OF_TURN))),
    "thinking_token_budget": Effect(4, needs_thoughts),
    "temperature": Effect(2, changes_text(prompt=STORY, seed=1)),
    "min_p": Effect(1.0, makes_greedy),
    "top_k": Effect(1, makes_greedy),
    "top_p": Effect(1e-6, makes_greedy),
    "top_p_decay": Effect(1e-6, check_decay),
    "top_p_min": Effect(0.99, changes_text(**HOT, top_p_decay=1e-6)),
    "top_p_reset_ids": Effect(WORDS, check_reset),
    "seed": Effect(11, check_seed),
    "frequency_penalty": Effect(2, changes_text(**COUNTING)),
    "presence_penalty": Effect(-2, changes_text(prompt=STORY, max_tokens=16)),
    "repetition_penalty": Effect(5, changes_text(**COUNTING | {"max_tokens": 2})),
    "no_repeat_ngram_size": Effect(2, check_ngrams),
    "logit_bias": Effect({str(CAT): 100}, gives(" cat", max_tokens=1)),
    "embedding_bias": Effect([0] * CAT + [1000], gives(" cat", max_tokens=1, **force(DOG))),
    "bad": Effect(["New York"], check_bad_words),
    "bad_token_ids": Effect([CAT], gives(" dog", max_tokens=1, logit_bias={CAT: 100, DOG: 60})),
    "allowed_token_ids": Effect([DOG], gives(" dog dog", **TWO_CATS)),
    "structured_outputs": Effect({"choice": ["jumps"]}, gives("jumps")),
    "stop": Effect(["at c"], gives(" c", **force(CAT))),
    "stop_token_ids": Effect([CAT], gives("", **force(CAT))),
    "end_id": Effect(CAT, counts(8, **force(END_OF_TURN))),
    "ignore_eos": Effect(True, counts(8, **force(END_OF_TURN))),
    "include_stop_str_in_output": Effect(True, gives(" ca", stop="ca", **force(CAT))),
    "repetition_detection": Effect(
        {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 3}, counts(3, **force(CAT))
    ),
    "n": Effect(2, check_n),
    "best_of": Effect(4, check_best_of),
    "use_beam_search": Effect(True, check_beams),
    "beam_width": Effect(3, check_beams),
    "length_penalty": Effect(-2, changes_text(**TO_A_FULL_STOP)),
    "early_stopping": Effect(True, changes_text(**TO_A_FULL_STOP, length_penalty=4)),
    "beam_search_diversity_rate": Effect(50, changes_text(**BEAMS)),
    "add_special_tokens": Effect(False, check_special_tokens),
    "truncate_prompt_tokens": Effect(3, check_truncation),
    "truncation_side": Effect("right", check_truncation_side),
    "cache_salt": Effect("tenant", check_cache_salt),
    "echo": Effect(True, gives("Red fox cat cat", **TWO_CATS)),
    "exclude_input_from_output": Effect(False, gives("Red fox cat cat", **TWO_CATS)),
    "detokenize": Effect(False, check_detokenize),
    "skip_special_tokens": Effect(False, gives("<|im_start|><|im_start|>", **SPECIALS)),
    "spaces_between_special_tokens": Effect(
        True, gives("<|im_start|> <|im_start|>", skip_special_tokens=False, **SPECIALS)
    ),
    "logprobs": Effect(True, check_logprobs),
    "top_logprobs": Effect(3, check_top_logprobs),
    "logprob_token_ids": Effect([CAT, DOG], check_scored_ids),
    "return_prompt_text": Effect(True, check_prompt_text),
    "prompt_logprobs": Effect(2, check_prompt_logprobs),
    "return_token_ids": Effect(True, check_token_ids),
    "return_perf_metrics": Effect(True, check_timings),
    "return_tokens_as_token_ids": Effect(True, check_tokens_as_ids),
    "priority": Effect(1, needs_flag),
    "kv_transfer_params": Effect({"do_remote_decode": True}, needs_flag),
    "ec_transfer_params": Effect({"hash": {}}, needs_flag),
    "mm_processor_kwargs": Effect({"do_image_splitting": False}, needs_flag),
    "vllm_xargs": Effect({"ngram_size": 30}, changes_nothing),
    "additional_model_outputs": Effect(["hidden"], is_refused),
    "apply_batched_logits_processor": Effect(True, is_refused),
    "logits_processor": Effect("module:Class", is_refused),
    "lookahead_config": Effect({"max_window_size": 4}, is_refused),
    "pad_id": Effect(0, is_refused),
    "return_context_logits": Effect(True, is_refused),
    "return_encoder_output": Effect(True, is_refused),
    "return_generation_logits": Effect(True, is_refused),
}


ERROR = {"X-Endturn-On-Unsupported": "error"}


def supported(server):
    return {p["name"] for p in server.http.get("/v1/parameters").json()["data"] if p["supported"]}


def check_effect(server, name, spelling=None):
    effect = EFFECTS[name]

    def ask(*prompt, **fields):
        unset = {name: None} if spelling else {}  # The helper's own defaults would disagree.
        return server.complete(*prompt, **fields | unset | {spelling or name: effect.value})

    if name in supported(server):
        effect.check(ask, server.complete)
    else:
        body = {"prompt": "Hi", spelling or name: effect.value}
        reply = server.http.post("/v1/completions", json=body, headers=ERROR)
        assert refusal(reply) == (400, "unsupported_parameter", spelling or name)
