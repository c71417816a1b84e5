"""How models divide a GPU's memory."""

import json
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from endturn.core.errors import SetupError
from endturn.launch import gpu_memory
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.gpu_memory import GIB, Claim, divide, divide_in_turns
from endturn.launch.options import ModelOptions
from endturn.launch.vllm import vllm_arguments
from endturn.model.files import Source
from endturn.model.weights import weight_bytes
from tests.support.models import copy_smol, edit_json

SIZES = {0: 80 * GIB, 1: 80 * GIB, 2: 24 * GIB}
CLAIMS = st.builds(
    Claim,
    name=st.just("m"),
    devices=st.sets(st.sampled_from([*SIZES]), min_size=1).map(tuple),
    need=st.integers(GIB, 12 * GIB),
    share=st.none() | st.floats(0.01, 0.5),
    grows=st.booleans(),
)


def test_chat_model_gets_what_the_others_leave():
    claims = [Claim("chat", (0,), 20 * GIB, grows=True), Claim("embed", (0,), 4 * GIB)]
    assert divide([*claims, Claim("set", (0,), share=0.12)], SIZES) == [0.75, 0.05, 0.12]


def test_models_that_do_not_fit_are_told_the_sum():
    claims = [Claim("a", (2,), 18 * GIB, grows=True), Claim("b", (0, 2), share=0.5)]
    with pytest.raises(SetupError) as raised:
        divide(claims, SIZES)
    assert str(raised.value).startswith(
        "The models on GPU 2 need 1.25 of its memory: 0.75 for 'a' (about 18.0 GiB) + 0.5 for 'b'"
    )


@given(st.lists(CLAIMS, min_size=2, max_size=5))
def test_shares_cover_each_need_and_fit_each_device(claims):
    try:
        shares = list(zip(claims, divide(claims, SIZES), strict=True))
    except SetupError:
        assume(False)
    for device, size in SIZES.items():
        here = [(claim, share) for claim, share in shares if device in claim.devices]
        assert sum(share for _, share in here) <= 1 + 1e-6
        for claim, share in here:
            assert (
                share == pytest.approx(claim.share) if claim.share else share * size >= claim.need
            )


def in_turns(*claims, leaving=(), most_loaded=None):
    return [*divide_in_turns(dict(enumerate(claims)), leaving, SIZES, most_loaded).values()]


def test_models_that_take_turns_grow_only_as_far_as_lets_the_small_ones_stay():
    chat = Claim("chat", (0,), 48 * GIB, grows=True, on_demand=True)
    embed = Claim("embed", (0,), 4 * GIB, on_demand=True)
    assert in_turns(chat, chat, embed) == [0.87, 0.87, 0.05]
    assert in_turns(chat, chat, embed, most_loaded=1) == [0.92, 0.92, 0.05]
    with pytest.raises(SetupError, match=r"need 1\.1 of its memory"):
        in_turns(chat, Claim("stays", (0,), share=0.5))


def test_replacement_must_fit_beside_the_old_model_unless_it_loads_on_demand():
    old = Claim("old", (0,), share=0.92, is_kept=True)
    new = Claim("new", (0,), 20 * GIB, grows=True)
    with pytest.raises(SetupError, match=r"'old' \(served now\).* With an --idle-timeout"):
        in_turns(new, old, leaving={1})
    assert in_turns(replace(new, on_demand=True), old, leaving={1}) == [0.92, 0.92]
    assert in_turns(new, replace(old, share=0.5), leaving={1}) == [0.42, 0.5]


def test_weights_in_several_formats_count_once(tmp_path):
    sizes = {"a.safetensors": 3, "b.safetensors": 4, "consolidated.safetensors": 7}
    for name, size in (sizes | {"pytorch_model.bin": 14}).items():
        (tmp_path / name).write_bytes(bytes(size))
    index = '{"weight_map": {"x": "a.safetensors", "y": "a.safetensors", "z": "b.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert weight_bytes(Source(str(tmp_path)), tmp_path) == 7


QWEN = {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
QWEN |= {"head_dim": 128, "hidden_size": 1024, "max_position_embeddings": 32768}
TOKEN = 2 * 8 * 128 * 2  # A layer's keys and values for one token, in 16 bits.
WINDOWED = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 512}
MIXED = {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", "sliding_window": 512}
MIXED |= {"layer_types": ["full_attention"] * 4 + ["sliding_attention"] * 24}
LATENT = {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}
LATENT |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
RECURRENT = {"architectures": ["Lfm2ForCausalLM"], "model_type": "lfm2"}
RECURRENT |= {"layer_types": ["full_attention", "conv", "conv", "conv"] * 7}
BATCH = ["--max-num-batched-tokens=1024"]


def shaped(folder, gib=1, embeds=False, **config):
    """Make a checkpoint of which only the config and the size of the weights are real."""
    copy_smol(folder, weights=False)
    edit_json(folder / "config.json", **QWEN | config)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(int(gib * GIB))
    if embeds:
        kinds = [("", "Transformer"), ("1_Pooling", "Pooling")]
        modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    return ModelOptions(str(folder), "vllm")


def cache_of(options):
    from endturn.engines.vllm.startup.kv_cache import context_cache_bytes

    return context_cache_bytes(vllm_arguments(open_checkpoint(options), options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({}, [], 28 * TOKEN * 32768),
        ({"embeds": True}, [], 28 * TOKEN * 32768),
        ({}, ["--kv-cache-dtype=fp8"], 28 * TOKEN * 32768 // 2),
        ({}, ["--tensor-parallel-size=2"], 28 * TOKEN * 32768 // 2),
        ({}, ["--tensor-parallel-size=16"], 28 * TOKEN * 32768 // 8),
        ({}, ["--pipeline-parallel-size=3"], 10 * TOKEN * 32768),
        ({}, ['--hf-overrides={"max_position_embeddings": 65536}'], 28 * TOKEN * 65536),
        (WINDOWED, BATCH, 28 * TOKEN * 2560),
        (MIXED, BATCH, TOKEN * (4 * 32768 + 24 * 2560)),
        (MIXED, [*BATCH, "--disable-hybrid-kv-cache-manager"], 28 * TOKEN * 32768),
        (LATENT, ["--tensor-parallel-size=2"], 28 * 576 * 2 * 32768),
        (RECURRENT, [], 7 * TOKEN * 32768),
    ],
)
def test_cache_of_one_context_follows_the_architecture_and_flags(tmp_path, config, flags, expected):
    assert cache_of(replace(shaped(tmp_path, **config), engine_flags=flags)) == expected


@pytest.mark.slow
def test_encoder_needs_no_cache():
    assert cache_of(ModelOptions("sentence-transformers/all-MiniLM-L6-v2", "vllm")) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "factor"), [("auto", 1), ("float32", 2)])
def test_share_holds_the_weights_and_one_context(tmp_path, monkeypatch, dtype, factor):
    monkeypatch.setattr(gpu_memory, "_gpu_sizes", lambda: {0: 80 * GIB})
    embedder = replace(shaped(tmp_path / "embed", 4, embeds=True), dtype=dtype)
    planned = gpu_memory.share_memory([shaped(tmp_path / "chat", 15), embedder])
    chat, embed = (float(p.options.engine_flags[-1].partition("=")[2]) * 80 for p in planned)
    assert embed == pytest.approx(factor * (4.4 + 3.5) + 1.5, abs=0.08)
    assert chat + embed == pytest.approx(0.92 * 80, abs=0.16)


@pytest.mark.slow
def test_contexts_that_cannot_fit_stop_the_start_and_a_shorter_one_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_memory, "_gpu_sizes", lambda: {0: 24 * GIB})
    first, second = shaped(tmp_path / "a", 4), shaped(tmp_path / "b", max_position_embeddings=2**17)
    with pytest.raises(SetupError, match=r"14\.0 of KV cache .* lower a --max-model-len"):
        gpu_memory.share_memory([first, second])
    assert len(gpu_memory.share_memory([first, replace(second, max_model_len=2**16)])) == 2
