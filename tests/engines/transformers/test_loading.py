"""A damaged checkpoint stops the start with one line that names the damage."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from endturn.core.errors import SetupError
from endturn.engines.transformers.loading import TransformersSettings, load_model
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from tests.engines.transformers.tiny import write_text_model
from tests.support.models import write_tiny
from tests.support.server import ENGINE_FLAGS, endturn, require_vllm

DOWN = "model.layers.0.mlp.down_proj.weight"


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    weights = {name: edit(name, tensor.clone()) for name, tensor in load_file(path).items()}
    save_file({n: t for n, t in weights.items() if t is not None}, path, {"format": "pt"})


def remove(folder, part):
    edit_weights(folder, lambda name, tensor: None if part in name else tensor)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def complaint(folder):
    with pytest.raises(SetupError) as caught:
        load_model(load_checkpoint(Source(str(folder))), TransformersSettings())
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "tied"), [(DOWN, False), ("lm_head.weight", False), ("embed_tokens.weight", True)]
)
def test_missing_tensor_is_named(tmp_path, name, tied):
    remove(write_tiny(tmp_path, tie_word_embeddings=tied), name)
    assert ("lm_head.weight" if tied else name) + " is missing" in complaint(tmp_path)


def test_misshapen_tensor_is_named(tmp_path):
    edit_weights(write_tiny(tmp_path), lambda name, t: t[:3] if name == DOWN else t)
    assert f"{DOWN} has shape [3, 128] where the config needs [64, 128]" in complaint(tmp_path)


@pytest.mark.parametrize("part", ["experts.1.w1", "experts.1.w2"])
def test_missing_expert_is_found(tmp_path, part):
    write_text_model(tmp_path, "mixtral", num_hidden_layers=1)
    remove(tmp_path, part)
    assert "experts" in complaint(tmp_path).partition("did not load")[2]


def test_encoder_needs_every_tensor_but_its_pooler(tmp_path):
    write_text_model(tmp_path, "bert", num_hidden_layers=1)  # Its head needs no pooler.
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "pooling").mkdir()
    (tmp_path / "pooling/config.json").write_text('{"pooling_mode": "mean"}')

    assert (
        load_model(load_checkpoint(Source(str(tmp_path))), TransformersSettings()).pooler
        is not None
    )
    remove(tmp_path, "query.weight")
    assert "query.weight is missing" in complaint(tmp_path)


def test_shard_that_is_cut_short_or_absent_is_named(tmp_path):
    model = write_text_model(tmp_path, "llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "shards", max_shard_size="13MB")
    (tmp_path / "model.safetensors").unlink()
    for path in (tmp_path / "shards").iterdir():
        path.replace(tmp_path / path.name)
    shard = max(tmp_path.glob("*.safetensors"))
    cut_short(shard)
    assert f"{shard.name} are cut short" in complaint(tmp_path)
    shard.unlink()
    assert shard.name in complaint(tmp_path)


@pytest.mark.parametrize("size", [0, 5000])
def test_pickled_weights_that_are_cut_short_are_refused(tmp_path, size):
    weights = write_tiny(tmp_path) / "model.safetensors"
    torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    os.truncate(tmp_path / "pytorch_model.bin", size)
    assert "did not load" in complaint(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.parametrize("damage", [DOWN, "cut"])
def test_server_exits_with_one_line(tmp_path, engine, damage):
    if engine == "vllm":
        require_vllm()
    write_tiny(tmp_path)
    cut_short(tmp_path / "model.safetensors") if damage == "cut" else remove(tmp_path, damage)
    result = endturn("serve", tmp_path, *ENGINE_FLAGS[engine], "--port", 0)
    assert result.returncode == 2
    assert damage in result.stderr.splitlines()[-1].replace(tmp_path.name, "")
    assert "Traceback" not in result.stderr
