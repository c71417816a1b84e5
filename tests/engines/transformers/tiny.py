"""Tiny random checkpoints of any architecture, with windows that short prompts cross."""

import json

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import SMOL, VOCAB_SIZE

WINDOW = 16
# Each setting applies only to a config that has such a field.
_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 1024,
    "hidden_size": 64,
    "hidden_size_per_layer_input": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 16,
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "index_topk"], WINDOW),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim"], 64),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "index_head_dim"], 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "index_n_heads": 8,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_chunk_size": 32,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "position_embedding_size": 64,
    **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
}


def _config(model_type, sizes, **settings):
    kind = CONFIG_MAPPING[model_type]
    known = {*kind().to_dict(), *kind.attribute_map}
    return kind(**{name: size for name, size in sizes.items() if name in known} | settings)


def make_text_model(model_type, **settings):
    return _make(AutoModelForCausalLM, _config(model_type, _TEXT, **settings))


def write_text_model(out, model_type, **settings):
    """Write the model, and return it as transformers loads it."""
    return _write(out, AutoModelForCausalLM, _config(model_type, _TEXT, **settings))


def write_multimodal(out, model_type, text_type, vision_type, processor, **settings):
    config = CONFIG_MAPPING[model_type](
        text_config=_config(text_type, _TEXT, **settings),
        vision_config=_config(vision_type, _VISION),
    )
    classes = {
        "processor_class": f"{processor}Processor",
        "image_processor_type": f"{processor}ImageProcessor",
    }
    (out / "preprocessor_config.json").write_text(json.dumps(classes))
    return _write(out, AutoModelForImageTextToText, config)


def _make(auto_class, config):
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).requires_grad_(False)
    # With its usual small weights, a random model ignores its context.
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=2 * weight.shape[-1] ** -0.5)
    model.get_input_embeddings().weight.normal_(std=0.1)
    return model.eval()


def _write(out, auto_class, config):
    _make(auto_class, config).save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(out)
    return auto_class.from_pretrained(out)
