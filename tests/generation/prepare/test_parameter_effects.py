"""Every parameter on every local engine: its effect on real output, or its refusal."""

import pytest

from endturn.core.params import ALIASES, PARAM_INFO
from tests.support import models
from tests.support.effects import EFFECTS, check_effect, supported
from tests.support.server import BOTH_ENGINES, Server

TENSORRT_FIELDS = """
    add_special_tokens additional_model_outputs apply_batched_logits_processor bad bad_token_ids
    beam_search_diversity_rate beam_width best_of detokenize early_stopping embedding_bias end_id
    exclude_input_from_output frequency_penalty guided_decoding ignore_eos
    include_stop_str_in_output length_penalty logits_processor lookahead_config max_new_tokens
    max_tokens min_length min_p min_tokens n no_repeat_ngram_size num_return_sequences pad_id
    presence_penalty random_seed repetition_penalty return_context_logits return_encoder_output
    return_generation_logits return_log_probs return_perf_metrics seed skip_special_tokens
    spaces_between_special_tokens stop stop_token_ids temperature top_k top_p top_p_decay
    top_p_min top_p_reset_ids truncate_prompt_tokens use_beam_search
"""


def test_every_declared_parameter_has_a_check():
    assert EFFECTS.keys() == PARAM_INFO.keys()


# It needs a tokenizer that adds something, and has the test below.
@pytest.mark.parametrize("name", sorted(EFFECTS.keys() - {"add_special_tokens"}))
def test_parameter_takes_effect_or_is_refused(server, name):
    check_effect(server, name)


@pytest.mark.parametrize("engine", BOTH_ENGINES)
@pytest.mark.slow
def test_add_special_tokens_takes_effect_and_chat_has_one_bos(tmp_path, engine):
    with Server(models.add_bos(models.write_tiny(tmp_path)), engine=engine) as server:
        check_effect(server, "add_special_tokens")
        ids = server.chat(return_token_ids=True).prompt_token_ids
        assert ids[0] == models.START_OF_TURN != ids[1]


@pytest.mark.parametrize("alias", ALIASES)
def test_alias_has_the_same_effect(transformers_server, alias):
    check_effect(transformers_server, ALIASES[alias], spelling=alias)


def test_42_of_tensorrt_llms_50_fields_take_effect(server):
    names = [ALIASES.get(field, field) for field in TENSORRT_FIELDS.split()]
    working = supported(server)
    assert set(names) <= PARAM_INFO.keys()
    assert (len(names), sum(name in working for name in names)) == (50, 42)


def test_temperature_below_vllms_floor_is_applied_exactly(server, reference, tokenizer):
    """Two tokens are biased to within 0.02 of each other: 88:12 at 0.01, and certain at 0.001."""
    ids = tokenizer("Red fox", return_tensors="pt").input_ids
    logits = reference(ids).logits[0, -1]
    gap = float(logits[models.CAT] - logits[models.DOG])
    fields = {"logit_bias": {models.CAT: 50.02, models.DOG: 50 + gap}, "n": 48, "seed": 0}
    drawn = {
        temperature: {
            c.text for c in server.complete(temperature=temperature, max_tokens=1, **fields).choices
        }
        for temperature in (0.01, 0.001)
    }
    assert drawn == {0.01: {" cat", " dog"}, 0.001: {" cat"}}


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_additive_penalties_leave_the_prompt_alone(server, name):
    plain, penalized = (
        server.complete("cat cat cat cat", max_tokens=1, **f) for f in ({}, {name: 2})
    )
    assert plain.choices[0].text == penalized.choices[0].text == " cat"
