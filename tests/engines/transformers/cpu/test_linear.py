"""Packed layers give what plain ones do, however a model calls them."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from endturn.engines.transformers.cpu.linear import pack_linear_layers

SHAPE = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
CALLS = st.tuples(st.sampled_from(["q_proj", "k_proj", "v_proj", "o_proj"]), st.integers(0, 1))


@settings(max_examples=20)
@given(calls=st.lists(CALLS, min_size=1), biased=st.booleans())
def test_siblings_may_get_any_input_in_any_order(calls, biased):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SHAPE, **HEADS, attention_bias=biased)
    plain = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for parameter in plain.parameters():
        parameter.normal_()  # Biases start at zero.
    packed = copy.deepcopy(plain)
    pack_linear_layers(packed)
    inputs = [torch.randn(2, 3, 16), torch.randn(2, 3, 16)]
    for name, which in calls:
        path = f"model.layers.0.self_attn.{name}"
        ours, theirs = (model.get_submodule(path)(inputs[which]) for model in (packed, plain))
        torch.testing.assert_close(ours, theirs)
