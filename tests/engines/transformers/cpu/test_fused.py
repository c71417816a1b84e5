"""A layer is fused only if that changes nothing, at any length and for any input."""

import pytest
import torch

from endturn.engines.transformers.cpu.fused import fuse_layers
from endturn.engines.transformers.cpu.linear import pack_linear_layers
from endturn.engines.transformers.paths.batch import SoloSequence
from tests.engines.transformers.tiny import make_text_model


def clamp_far_out(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.clamp(max=1e4))


def add_an_idle_part(model):
    model.model.layers[0].mlp.image_proj = torch.nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("model_type", "settings", "quirk", "count"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, None, 4),
        ("mistral", {}, None, 4),  # Its window is in the mask.
        ("qwen3", {}, None, 4),  # It normalises each head.
        ("smollm3", {}, None, 3),  # Every fourth layer has no RoPE.
        ("granite", {"residual_multiplier": 0.99}, None, 0),
        ("llama", {"hidden_act": "gelu"}, None, 0),
        ("ministral3", {}, None, 0),  # It scales queries, but only thousands of tokens in.
        ("llama", {}, clamp_far_out, 3),
        ("llama", {}, add_an_idle_part, 3),
    ],
)
def test_only_equal_layers_are_fused(model_type, settings, quirk, count):
    model = make_text_model(model_type, vocab_size=64, **settings)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.uniform_(0.5, 1.5)
    if quirk:
        quirk(model)
    ids = list(range(40))
    expected = model(torch.tensor([ids])).logits[0]

    pack_linear_layers(model)
    assert len(fuse_layers(model)) == count
    solo = SoloSequence(model, [])
    logits = [solo.feed(part, all_logits=True) for part in (ids[:5], ids[5:39], ids[39:])]
    torch.testing.assert_close(torch.cat(logits), expected, rtol=0, atol=1e-3)
