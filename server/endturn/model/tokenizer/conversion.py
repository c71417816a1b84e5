"""Convert tiktoken and SentencePiece tokenizers to the fast tokenizers that endturn uses.

Each copy is checked against its original, since a difference would corrupt prompts unnoticed.
"""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerBase

from endturn.core.errors import SetupError
from endturn.model.tokenizer.batch import SAMPLES


def from_own_class(original: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Convert a tokenizer that is the checkpoint's own Python class."""
    encoding = _tiktoken_of(original)
    if encoding is None:
        raise SetupError(
            f"The tokenizer {type(original).__name__} has neither a tokenizer.json nor a tiktoken "
            "vocabulary. Name a copy that has a tokenizer.json with --tokenizer."
        )
    added = {i: _special(text) for text, i in encoding._special_tokens.items()}
    backend = _from_tiktoken(encoding, added | dict(original.added_tokens_decoder))

    def encode(text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = original(text, add_special_tokens=add_special_tokens)["input_ids"]
        return ids

    [letter], framed = encode("a", add_special_tokens=False), encode("a")
    at = framed.index(letter)
    _frame(backend, framed[:at], framed[at + 1 :])
    _verify(backend, encode)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=original.chat_template,
        response_template=original.response_template,
        **original.special_tokens_map,
    )


def from_mistral(original: Any) -> PreTrainedTokenizerBase:
    """Convert a mistral-common tokenizer, whether Tekken or SentencePiece."""
    pieces: list[str] = original.vocab()
    added = {i: _special(text) for i, text in enumerate(pieces) if original.is_special(i)}
    if encoding := _tiktoken_of(original):
        backend = _from_tiktoken(encoding, added, first_id=original.num_special_tokens)
    else:
        backend = _from_sentencepiece(original._model, added)
    _frame(backend, [original.bos_id], [])
    _verify(backend, lambda text: original.encode(text, bos=True, eos=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=pieces[original.bos_id],
        eos_token=pieces[original.eos_id],
    )


def _tiktoken_of(owner: object) -> Any:
    # The attribute's name differs between classes, and tiktoken may not be installed.
    return next((held for held in vars(owner).values() if hasattr(held, "_mergeable_ranks")), None)


def _from_tiktoken(encoding: Any, added: Mapping[int, AddedToken], first_id: int = 0) -> Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(pattern=encoding._pat_str)
    converter.load_tiktoken_bpe = lambda _: encoding._mergeable_ranks
    ranks, merges = converter.extract_vocab_merges_from_model(None)
    vocab = {added[i].content: i for i in range(first_id)}
    vocab |= {text: first_id + rank for text, rank in ranks.items()}
    converter.tokenizer = lambda: Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    backend: Tokenizer = converter.converted()
    _add(backend, added)
    return backend


def _from_sentencepiece(model: Any, added: Mapping[int, AddedToken]) -> Tokenizer:
    from transformers.tokenization_utils_base import generate_merges

    vocab = {model.id_to_piece(i): i for i in range(model.vocab_size())}
    scores = {piece: model.get_score(i) for piece, i in vocab.items() if i not in added}
    backend = Tokenizer(models.BPE(vocab, generate_merges(vocab, scores), byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    _add(backend, added)
    return backend


def _special(text: str) -> AddedToken:
    return AddedToken(text, special=True, normalized=False)


def _add(backend: Tokenizer, added: Mapping[int, AddedToken]) -> None:
    # A new token gets the next free id, so a gap in the ids needs a filler.
    size = backend.get_vocab_size()
    ids = sorted({*added, *range(size, max(added, default=0))})
    backend.add_tokens([added.get(i) or _special(f"<|unassigned_{i}|>") for i in ids])
    for token_id, token in added.items():
        if backend.token_to_id(token.content) != token_id:
            raise _differs(f"the token {token.content}")


def _frame(backend: Tokenizer, before: list[int], after: list[int]) -> None:
    """Set the tokens that go around a text, such as a BOS."""
    if before or after:
        backend.post_processor = processors.TemplateProcessing(
            single=[*(f"id{i}" for i in before), "$A", *(f"id{i}" for i in after)],
            special_tokens=[
                {"id": f"id{i}", "ids": [i], "tokens": [backend.id_to_token(i)]}
                for i in {*before, *after}
            ],
        )


def _verify(backend: Tokenizer, encode: Callable[[str], list[int]]) -> None:
    for text in SAMPLES:
        if backend.encode(text).ids != list(encode(text)):
            raise _differs(f"the text {text!r}")


def _differs(where: str) -> SetupError:
    return SetupError(
        f"This checkpoint's tokenizer could not be converted: the copy differs on {where}. "
        "Name a checkpoint that has its tokenizer.json with --tokenizer."
    )
