"""Tiny checkpoints whose tokenizer or chat format is not a tokenizer.json with Jinja.

Their vocabulary is the start of a real one that mistral-common ships, so they open quickly.
"""

import functools
import json
import shutil
from importlib.resources import files

RANKS = 3000
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
}
# It has what Kimi's pattern has and few others do: a script by name, and classes that intersect.
PATTERN = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'ll)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
OWN_CLASS = f"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

LETTERS = bytes_to_unicode()
BYTES = {{letter: byte for byte, letter in LETTERS.items()}}


class Own(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "tiktoken.model"}}

    def __init__(self, vocab_file, added_tokens_decoder, **settings):
        ranks = load_tiktoken_bpe(vocab_file)
        names = {{i: token.content for i, token in added_tokens_decoder.items()}}
        marks = {{names.get(i, f"<|spare_{{i}}|>"): i for i in range(len(ranks), len(ranks) + 16)}}
        self.model = tiktoken.Encoding(
            "own", pat_str={PATTERN!r}, mergeable_ranks=ranks, special_tokens=marks
        )
        spelt = map(self.model.decode_single_token_bytes, range(self.model.n_vocab))
        self.pieces = ["".join(LETTERS[byte] for byte in token) for token in spelt]
        self.ids = {{piece: i for i, piece in enumerate(self.pieces)}}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return self.ids

    def _tokenize(self, text):
        return [self.pieces[i] for i in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token):
        return self.ids[token]

    def _convert_id_to_token(self, index):
        return self.pieces[index]

    def convert_tokens_to_string(self, tokens):
        return bytes(BYTES[letter] for letter in "".join(tokens)).decode(errors="replace")
"""
# Like Kimi K2.5's, it hands its template a variable that it computes.
PREPARES_TOOLS = """
    def apply_chat_template(self, conversation, tools=None, **options):
        names = " and ".join(tool["function"]["name"] for tool in tools or ())
        return super().apply_chat_template(conversation, tools=tools, listed=names, **options)
"""
# Like Kimi K3's, it has no template and encodes a chat piece by piece, cutting through words.
ENCODES_CHATS = """
    def apply_chat_template(self, conversation, add_generation_prompt, thinking=True, **_):
        start, end = self.ids["<|im_start|>"], self.ids["<|im_end|>"]
        plain, ids = self.model.encode_ordinary, []
        for message in conversation:
            parts = message["content"] or ""
            text = parts if isinstance(parts, str) else "".join(part["text"] for part in parts)
            ids += [start, *plain(message["role"]), *plain(text), end]
        opening = [start, *plain("assistant"), *plain("think" if thinking else "say")]
        return ids + (opening if add_generation_prompt else [])
"""
TEMPLATE = (
    "{{ listed }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
DEEPSEEK = (
    *("<\uff5cend▁of▁sentence\uff5c>", "<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cUser\uff5c>"),
    *("<\uff5cAssistant\uff5c>", "<\uff5cSystem\uff5c>", "\uff5cDSML\uff5c", "<think>", "</think>"),
)
INKLING = (
    *("<|content_model_end_sampling|>", "<|endoftext|>", "<|end_message|>", "<|audio_end|>"),
    *(f"<|message_{role}|>" for role in ("user", "model", "system", "tool")),
    *(f"<|content_{kind}|>" for kind in ("text", "image", "thinking", "xml", "audio_input")),
    *("<|content_invoke_tool_json|>", "<|content_tool_error|>"),
)
COHERE = (
    *("<|END_OF_TURN_TOKEN|>", "<BOS_TOKEN>", "<|START_OF_TURN_TOKEN|>"),
    *(f"<|{role}_TOKEN|>" for role in ("USER", "CHATBOT", "SYSTEM")),
    *(f"<|{edge}_{part}|>" for edge in ("START", "END") for part in ("TEXT", "THINKING", "ACTION")),
)
_MISTRAL_MARKS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] [/THINK]"
)


@functools.cache
def _tekken():
    whole = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    return whole | {"vocab": whole["vocab"][:RANKS]}


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _write_config(out, vocab_size, **settings):
    """It names no end token, so that only the tokenizer or the chat format can supply one."""
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": None}
    _write_json(out / "config.json", kind | SHAPE | {"vocab_size": vocab_size} | settings)


def _write_ranks(out):
    lines = (f"{token['token_bytes']} {token['rank']}\n" for token in _tekken()["vocab"])
    (out / "tiktoken.model").write_text("".join(lines))


def write_tekken(out, version="v3"):
    sizes = {"default_vocab_size": RANKS + 100, "default_num_special_tokens": 100}
    content = _tekken() | {"config": _tekken()["config"] | sizes | {"version": version}}
    if version != "v3":
        content["special_tokens"] = [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(_MISTRAL_MARKS.split())
        ]
    _write_json(out / "tekken.json", content)
    _write_config(out, RANKS + 100)
    return out


def write_tekken_beside_json(out):
    from transformers import AutoTokenizer

    write_tekken(out)
    _write_config(out, RANKS + 100, model_type="mistral", architectures=["MistralForCausalLM"])
    tokenizer = AutoTokenizer.from_pretrained(out, mistral_format=False)
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    tokenizer.chat_template = (
        "<s>{% for m in messages %}"
        "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '</s>' }}"
        "{% endfor %}"
    )
    tokenizer.save_pretrained(out)
    return out


def write_sentencepiece(out):
    _write_config(out, 32768)
    shipped = files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
    shutil.copyfile(shipped, out / "tokenizer.model.v3")
    return out


def write_own_class(out, method=PREPARES_TOOLS, template=TEMPLATE):
    _write_config(out, RANKS + 16)
    _write_ranks(out)
    (out / "own.py").write_text(OWN_CLASS + method)
    if template:
        (out / "chat_template.jinja").write_text(template)
    marks = {RANKS: "[EOS]", RANKS + 2: "<|im_start|>", RANKS + 5: "<|im_end|>"}
    settings = {
        "auto_map": {"AutoTokenizer": ["own.Own", None]},
        "tokenizer_class": "Own",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {i: {"content": t, "special": True} for i, t in marks.items()},
    }
    _write_json(out / "tokenizer_config.json", settings)
    return out


def write_without_template(out, marks, **settings):
    """The first of `marks` ends a turn, and the tokenizer's EOS is another token."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    _write_config(out, RANKS + len(marks) + 1, **settings)
    _write_ranks(out)
    backend = TikTokenConverter(str(out / "tiktoken.model")).converted()
    (out / "tiktoken.model").unlink()
    backend.add_tokens(list(marks))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(out)
    return out


def add_weights(folder):
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return folder


def make_native(folder):
    """Mistral's own layout: params.json and consolidated weights, with no config.json."""
    import torch
    from safetensors.torch import save_file

    vocab_size = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    (folder / "config.json").unlink()
    shape = {"dim": 64, "hidden_dim": 64, "head_dim": 64, "n_layers": 1, "n_heads": 1}
    rest = {"n_kv_heads": 1, "norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 4096}
    _write_json(folder / "params.json", shape | rest | {"vocab_size": vocab_size})
    matrices = [f"attention.w{x}" for x in "qkvo"] + [f"feed_forward.w{x}" for x in "123"]
    sizes = {"tok_embeddings": (vocab_size, 64), "output": (vocab_size, 64), "norm": (64,)}
    sizes |= {f"layers.0.{name}": (64, 64) for name in matrices}
    sizes |= {f"layers.0.{name}_norm": (64,) for name in ("attention", "ffn")}
    torch.manual_seed(0)
    weights = {f"{name}.weight": torch.randn(size) / 8 for name, size in sizes.items()}
    save_file(weights, folder / "consolidated.safetensors")
    return folder
