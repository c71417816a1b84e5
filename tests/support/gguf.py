"""GGUF files, converted from the checkpoints that tests run.

`python -m tests.support.gguf OUT.gguf` writes SmolLM2's.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import pytest

from tests.support import models
from tests.support.server import Server
from tests.support.tools import find_tool


def convert(folder, out, *, vocabulary=None, splitting="smollm", metadata=()):
    """A Llama checkpoint in float32. `vocabulary` writes one in place of the checkpoint's."""
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(out, "llama")
    _add_shape(writer, config)
    if vocabulary:
        vocabulary(writer)
    else:
        _add_vocabulary(writer, folder, config, splitting)
    for key, value in dict(metadata).items():
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(key, value)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs, where transformers rotates the two halves.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def _add_shape(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config.get("rope_parameters", config)["rope_theta"]))


def _add_vocabulary(writer, folder, config, splitting):
    from transformers import AutoTokenizer

    spec = json.loads((folder / "tokenizer.json").read_bytes())
    vocab, added = spec["model"]["vocab"], {token["id"] for token in spec["added_tokens"]}
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types([kinds[i in added] for i in range(len(vocab))])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(AutoTokenizer.from_pretrained(folder).chat_template)


def serve_gguf(path, *flags, **options):
    """With one thread, since llama.cpp's threads spin while they wait for a busy core."""
    flags = ["--llama-server", find_tool("llama-server"), "--threads", "1", *flags]
    return Server(path, *flags, engine="auto", **options)


@pytest.fixture(scope="session")
def stale_gguf(stale_checkpoint, tmp_path_factory):
    path = convert(stale_checkpoint, tmp_path_factory.mktemp("gguf") / "stale.gguf")
    yield path
    path.unlink()  # pytest keeps old runs' folders, and this is half a gigabyte.


@pytest.fixture(scope="session")
def tiny_gguf(tiny_checkpoint, tmp_path_factory):
    return convert(tiny_checkpoint, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="session")
def llamacpp_server(stale_gguf):
    """One server runs everything, on the harder file."""
    with serve_gguf(stale_gguf, "--max-model-len", 1024) as server:
        yield server


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        convert(models.copy_smol(Path(scratch)), Path(sys.argv[1]))
