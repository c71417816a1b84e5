"""Read a GGUF file's metadata as the configs and tokenizer of a Hugging Face checkpoint."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from endturn.core.errors import SetupError, first_line

_VOCABULARY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4

# A GGUF file does not contain its pre-tokenizer, only llama.cpp's name for it. transformers has the
# patterns for most names, and these are the rest.
_PLAIN_SPLIT = ("gpt-2", "phi-2", "mpt", "olmo", "jais")
_DIGITS_APART = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_SPLITS = {
    "default": (
        r"[\p{P}\$\+<=>\^~\|]+",
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)",
        r"\p{N}+",
        r"[0-9][0-9][0-9]",
    ),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
}
_WORDS_BEFORE_MERGES = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "lfm2", "tekken")


@dataclass(frozen=True, slots=True)
class Gguf:
    path: Path
    metadata: Mapping[str, Any] = field(repr=False)

    def of_model(self, key: str) -> Any:
        return self.metadata.get(f"{self.metadata['general.architecture']}.{key}")

    def of_vocabulary(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(_VOCABULARY + key, default)

    @property
    def is_byte_level(self) -> bool:
        return bool(self.of_vocabulary("model") == "gpt2")

    @property
    def splitting(self) -> str:
        """llama.cpp's name for the pre-tokenizer, which splits text before BPE merges it."""
        return str(self.of_vocabulary("pre") or "default")

    @property
    def config(self) -> dict[str, Any]:
        ends = (self.of_vocabulary(f"{role}_token_id") for role in ("eos", "eot", "eom"))
        return {
            "vocab_size": len(self.of_vocabulary("tokens")),
            "max_position_embeddings": self.of_model("context_length"),
            "eos_token_id": [token_id for token_id in ends if token_id is not None],
        }

    @property
    def generation_config(self) -> dict[str, Any]:
        stated = {
            ours: self.metadata.get(f"general.sampling.{its}") for its, ours in _SAMPLING.items()
        }
        # The values are stored as float32, where 0.7 is 0.699999988.
        return {name: round(value, 6) for name, value in stated.items() if value is not None}

    @property
    def chat_templates(self) -> dict[str, str]:
        return {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": text
            for key, text in self.metadata.items()
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        }


def read_gguf(path: Path) -> Gguf:
    """Read the file's metadata, without any tensor."""
    from transformers.integrations.gguf import read_gguf_metadata

    try:
        metadata, _ = read_gguf_metadata(path, [f"{_VOCABULARY}tokens", f"{_VOCABULARY}merges"])
    except (OSError, ValueError, struct.error) as error:
        raise SetupError(f"'{path}' is not a readable GGUF file: {first_line(error)}") from None
    model = Gguf(path, metadata)
    if model.of_model("pooling_type"):
        raise SetupError(f"'{path}' is an embedding model. Serve its original checkpoint instead.")
    if not model.of_vocabulary("tokens"):
        raise SetupError(f"'{path}' has no vocabulary, so it is not a language model.")
    return model


def build_tokenizer(model: Gguf) -> transformers.PreTrainedTokenizerBase:
    try:
        backend = _byte_level(model) if model.is_byte_level else _converted(model)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise SetupError(
            f"The tokenizer in '{model.path}' did not load ({first_line(error)}). "
            "Name the original checkpoint with --tokenizer."
        ) from None
    tokens = model.of_vocabulary("tokens")
    backend.add_tokens(
        [
            AddedToken(text, special=kind != _USER_DEFINED, normalized=False)
            for text, kind in zip(tokens, model.of_vocabulary("token_type", ()), strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    ids = {role: model.of_vocabulary(f"{key}_token_id") for role, key in _ROLES.items()}
    roles = {role: tokens[i] for role, i in ids.items() if i is not None and i < len(tokens)}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    # If the file does not say, llama.cpp adds BOS for SentencePiece and one family of BPE.
    usual = not model.is_byte_level or model.splitting in _WORDS_BEFORE_MERGES
    tokenizer.backend_tokenizer.post_processor = framing(model, bos_by_default=usual)
    return tokenizer


def _byte_level(model: Gguf) -> Tokenizer:
    """Build a byte-level BPE tokenizer. transformers' conversion loses non-ASCII control tokens."""
    vocab = {text: i for i, text in enumerate(model.of_vocabulary("tokens"))}
    merges = [tuple(merge.split(" ")) for merge in model.of_vocabulary("merges")]
    whole_words = model.splitting in _WORDS_BEFORE_MERGES
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=whole_words))
    # An unknown name gets a temporary rule. The engine finds the real one before the first prompt.
    rules = splitting_rules()
    tokenizer.pre_tokenizer = rules.get(model.splitting, rules["gpt-2"])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def splitting_rules() -> dict[str, pre_tokenizers.PreTokenizer]:
    """Return the known pre-tokenizers by llama.cpp's names. Several names may share one."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), plain])
    named = {name: (pattern,) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()} | _SPLITS
    built = {patterns: _split_by(patterns) for patterns in set(named.values())}
    return {
        **dict.fromkeys(_PLAIN_SPLIT, plain),
        **dict.fromkeys(_DIGITS_APART, digits),
        **{name: built[patterns] for name, patterns in named.items()},
    }


def _split_by(patterns: tuple[str, ...]) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def _converted(model: Gguf) -> Tokenizer:
    from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer

    architecture, vocabulary, _ = get_gguf_tokenizer(model.path)
    tokenizer, _ = convert_gguf_tokenizer(architecture, vocabulary)
    return tokenizer


def framing(model: Gguf, *, bos_by_default: bool) -> processors.TemplateProcessing:
    """Return the post-processor that adds BOS and EOS around a text."""
    bos, eos = (model.of_vocabulary(f"{role}_token_id") for role in ("bos", "eos"))
    adds_bos = model.of_vocabulary("add_bos_token", bos_by_default)
    before = [bos] if bos is not None and adds_bos else []
    after = [eos] if eos is not None and model.of_vocabulary("add_eos_token") else []
    return processors.TemplateProcessing(
        single=[*map(str, before), "$A", *map(str, after)],
        special_tokens=[(str(token_id), token_id) for token_id in {*before, *after}],
    )
