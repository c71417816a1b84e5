"""Every architecture matches `generate`, on the fastest path that can run it."""

import logging

import pytest

from endturn.engines.transformers.loading import TransformersSettings
from endturn.engines.transformers.paths.choice import choose_path
from tests.engines.transformers.compare import assert_equals_generate, greedy
from tests.engines.transformers.tiny import (
    WINDOW,
    make_text_model,
    write_multimodal,
    write_text_model,
)
from tests.support.server import Server

SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
LONGROPE = {
    "original_max_position_embeddings": WINDOW,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
QUICK = [
    ("mistral", "fast", {}),
    ("deepseek_v32", "plain", LATENT),
    ("phi3", "plain", LONGROPE),
]
SLOW = [
    *[(name, "fast", {}) for name in ("llama", "mixtral", "ministral3", "qwen3", "qwen3_moe")],
    *[(name, "fast", {}) for name in ("gpt_oss", "glm4_moe", "minimax_m2", "olmo3", "smollm3")],
    *[(name, "fast", {}) for name in ("gemma2", "cohere2", "exaone4", "granite", "phi3", "gpt2")],
    ("phi", "fast", DYNAMIC),
    ("gemma3_text", "fast", SLIDING),
    ("gemma4_text", "fast", SLIDING | {"num_kv_shared_layers": 2}),
    ("deepseek_v3", "fast", LATENT),
    ("glm_moe_dsa", "plain", LATENT),
    ("llama4_text", "plain", {}),
    ("qwen3_next", "plain", {}),
    ("falcon_h1", "plain", {"mamba_d_ssm": 128}),
    ("lfm2", "plain", {"layer_types": ["conv", "full_attention"] * 2}),
    ("mamba", "plain", {"state_size": 4}),
    ("bloom", "plain", {}),
    ("moshi", "plain", {}),  # Only its cache knows the window.
]


def case(name, *rest, slow):
    return pytest.param(name, *rest, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("model_type", "path", "settings"),
    [*(case(*each, slow=False) for each in QUICK), *(case(*each, slow=True) for each in SLOW)],
)
def test_architecture_equals_generate(tmp_path, caplog, model_type, path, settings):
    model = write_text_model(tmp_path, model_type, **settings)
    with caplog.at_level(logging.INFO, "endturn"):
        assert_equals_generate(tmp_path, model, [3, 300, 1, 12], TransformersSettings())
    assert f"takes the {path} path" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "parts", "settings"),
    [
        ("mistral3", ("mistral", "pixtral", "Pixtral"), {}),
        ("gemma4", ("gemma4_text", "gemma4_vision", "Gemma4"), SLIDING),
        ("llama4", ("llama4_text", "llama4_vision_model", "Llama4"), {}),
    ],
)
def test_multimodal_model_serves_text_without_its_processor(tmp_path, model_type, parts, settings):
    model = write_multimodal(tmp_path, model_type, *parts, **settings)
    prompt = list(range(1000, 1030))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with Server(tmp_path) as server:
        choice = server.complete(prompt, ignore_eos=True, return_token_ids=True).choices[0]
        refused = server.post_chat(messages=[{"role": "user", "content": [image]}])
    assert choice.token_ids == greedy(model, prompt, 8)
    assert refused.status_code == 400
    assert "pip install torchvision" in refused.text or "processor did not load" in refused.text


def count_columns_as_positions(model):
    def hook(_, arguments, options):
        return arguments, options | {"position_ids": None}

    model.register_forward_pre_hook(hook, with_kwargs=True)


def keep_state_in_a_module(model):
    previous = []

    def hook(_, inputs, output):
        is_step = inputs[0].shape[1] == 1
        previous.append(output.mean(dim=1, keepdim=True))
        return output + previous[-2] if is_step else output

    model.get_input_embeddings().register_forward_hook(hook)


def read_a_weight_directly(model):
    def hook(mlp, _, output):
        return output + mlp.down_proj.weight[:, 0]

    model.model.layers[0].mlp.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("quirk", "path"),
    [
        (count_columns_as_positions, "plain"),
        (keep_state_in_a_module, "serial"),
        (read_a_weight_directly, "fast"),
    ],
)
def test_trial_finds_what_no_config_shows(tmp_path, quirk, path):
    original = write_text_model(tmp_path, "llama", num_hidden_layers=1)

    def load():
        model = type(original).from_pretrained(tmp_path)
        quirk(model)
        return model

    model, chosen = choose_path(load, list(range(100, 110)))
    assert chosen == path
    assert greedy(model, [7, 8, 9], 4) == greedy(load(), [7, 8, 9], 4)


def test_fused_layer_that_fails_the_trial_is_taken_back(caplog):
    def halve_when_cached(_, __, options, output):
        return (output[0] / 2, output[1]) if options["use_cache"] else output

    model = make_text_model("llama", num_hidden_layers=1, vocab_size=128)
    model.model.layers[0].self_attn.register_forward_hook(halve_when_cached, with_kwargs=True)
    expected = greedy(model, [7, 8, 9], 8)
    with caplog.at_level(logging.INFO, "endturn"):
        model, path = choose_path(lambda: model, list(range(100, 110)))
    assert path == "fast"
    assert "not fused" in caplog.text
    assert greedy(model, [7, 8, 9], 8) == expected
