"""The checkpoints that tests run."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"  # It was trained to call tools.
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
# Token ids of that model. A bias of 100 forces one, whatever the model would have said.
END_OF_TEXT, START_OF_TURN, END_OF_TURN, CAT, DOG = 0, 1, 2, 2644, 2767
VOCAB_SIZE = 49152


def force(token_id):
    return {"logit_bias": {str(token_id): 100}}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def copy_smol(out, *, weights=True):
    source = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    out.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, out / path.name)
    if weights:
        (out / "model.safetensors").symlink_to((source / "model.safetensors").resolve())
    return out


def forget_end_of_turn(folder):
    """Make the configs forget the token that the template ends a turn with."""
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=END_OF_TEXT)
    for path in (folder / "tokenizer_config.json", *folder.glob("special_tokens_map.json")):
        edit_json(path, eos_token="<|endoftext|>")
    return folder


def write_stale(out):
    return forget_end_of_turn(copy_smol(out))


def add_bos(folder):
    """Have the tokenizer start each text with a BOS, as most do and SmolLM2's does not."""
    from tokenizers import Tokenizer, processors

    path = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", START_OF_TURN)]
    )
    tokenizer.save(path)
    return folder


def with_tools_template(folder):
    template = files("endturn.model") / "templates/chatml-tools.jinja"
    (folder / "chat_template.jinja").write_text(template.read_text())
    return folder


def write_tiny(out, model_type="llama", **settings):
    """Random weights behind SmolLM2's tokenizer, so that the engine is nearly free."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 8192,
        "bos_token_id": START_OF_TURN,
        "eos_token_id": END_OF_TURN,
    }
    config = AutoConfig.for_model(model_type, **shape | settings)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(out)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(out)
    return out
