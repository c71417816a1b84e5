"""vLLM would serve a mixture of experts that lacks a tensor, so the start is stopped first."""

import json

import pytest

from endturn.core.errors import SetupError
from endturn.model.weights import check_weight_files, find_gaps
from tests.engines.transformers.tiny import write_text_model
from tests.support.server import require_vllm

QUANTISED = {
    f"model.layers.{layer}.mlp.experts.{expert}.{part}.{tensor}"
    for layer in (1, 3)
    for expert in range(3)
    for part in ("up", "down")
    for tensor in (("weight",) if expert == 2 else ("qweight", "scales"))
} | {f"model.layers.{layer}.attention.weight" for layer in (0, 1, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "qwen2_moe", "olmoe", "gpt_oss", "llama"])
def test_any_missing_tensor_is_named_and_a_whole_checkpoint_passes(kind, tmp_path):
    require_vllm()
    from vllm.config import ModelConfig

    from endturn.engines.vllm.startup.weights import refuse_missing_tensors

    write_text_model(tmp_path, kind, num_hidden_layers=2)
    config = ModelConfig(str(tmp_path), skip_tokenizer_init=True)
    stored = check_weight_files(tmp_path)
    refuse_missing_tensors(config, stored)
    for name in sorted(stored)[:: len(stored) // 12]:
        with pytest.raises(SetupError, match=rf"lack {name}\. Copy"):
            refuse_missing_tensors(config, stored - {name})


def test_gap_among_experts_is_found_however_they_are_quantised(tmp_path):
    assert find_gaps(tmp_path, QUANTISED) == set()
    expert = "model.layers.3.mlp.experts.1"
    for lost, parts in ((f"{expert}.up", ["up"]), (expert, ["up", "down"])):
        stored = {name for name in QUANTISED if not name.startswith(lost)}
        assert find_gaps(tmp_path, stored) == {f"{expert}.{part}" for part in parts}


def test_index_shows_a_lost_tensor_and_may_list_what_was_taken_out_on_purpose(tmp_path):
    spare = ["lm_head.weight", "model.layers.0.inv_freq", "model.layers.4.attention.weight"]
    index = {"weight_map": dict.fromkeys([*QUANTISED, *spare], "shard.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert find_gaps(tmp_path, QUANTISED) == set()
    for name in ("model.layers.1.attention.weight", "model.layers.1.mlp.experts.0.up.scales"):
        assert find_gaps(tmp_path, QUANTISED - {name}) == {name}
