"""A prompt that is tokenised in cached pieces has exactly the ids of the whole."""

import random
import tracemalloc

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.tokenizer import pieces
from endturn.model.tokenizer.batch import BatchEncoder
from endturn.model.tokenizer.codec import Codec
from endturn.model.tokenizer.pieces import PieceEncoder
from tests.support.models import SMOL

CONTROLS = ["<|end|>", "<|user|>", "</s>", "[INST]", "_go"]
# Each overlaps a control token, or competes with it for the spaces around it.
RIVALS = ["\n\n", "  ", "a<", ">b", "<|end|>\n", "\n</s>\n", "end", "]["]
WORDS = [*CONTROLS * 3, *RIVALS, *"ab <>|\n\t", "<|", "é", "e\u0301", "\u0338", "ﬁ", "A", "\u3000"]
NORMALIZERS = [
    None,
    normalizers.Sequence([]),
    normalizers.NFC(),
    normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]),
    normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
    normalizers.Replace(Regex(" {2,}"), " "),
]
PRE_TOKENIZERS = [
    None,
    pre_tokenizers.ByteLevel(add_prefix_space=False),
    pre_tokenizers.ByteLevel(add_prefix_space=True),
    *(pre_tokenizers.Metaspace(prepend_scheme=scheme) for scheme in ("first", "always", "never")),
    pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
]


def random_tokenizer(rng):
    letters = sorted({*"".join(WORDS), "▁", *pre_tokenizers.ByteLevel.alphabet()})
    merges = [("a", "b"), ("▁", "a"), ("Ġ", "a"), ("Ċ", "Ċ"), ("<", "|"), ("b", "<"), ("▁", "▁")]
    texts = letters + ["".join(pair) for pair in merges]
    if rng.random() < 0.5:
        model = models.BPE({text: i for i, text in enumerate(texts)}, merges)
    else:
        model = models.Unigram([(text, -rng.random()) for text in texts], 0)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = rng.choice(NORMALIZERS)
    tokenizer.pre_tokenizer = rng.choice(PRE_TOKENIZERS)
    flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
    added = [
        AddedToken(text, **{flag: rng.random() < 0.3 for flag in flags})
        for text in CONTROLS + rng.sample(RIVALS, rng.randrange(3))
    ]
    # The library hangs or panics on a token that is stripped to nothing.
    tokenizer.add_tokens(
        [AddedToken(t.content, normalized=False) if t.content.isspace() else t for t in added]
    )
    return tokenizer


def test_any_tokenizer_gives_the_ids_of_the_whole(monkeypatch):
    monkeypatch.setattr(pieces, "_MIN_PIECE_LENGTH", 1)
    rng, compared = random.Random(0), 0
    for _ in range(250):
        tokenizer = random_tokenizer(rng)
        encoder = PieceEncoder(tokenizer, tokenizer.get_added_tokens_decoder().values(), 2**20)
        plain, words = BatchEncoder(tokenizer), []
        for _ in range(12):  # A history that grows, and is edited anywhere.
            place = rng.randint(0, len(words))
            words[place : place + rng.randrange(3)] = rng.choices(WORDS, k=5)
            text = "".join(words)
            assert encoder.encode(plain, text, None) == tokenizer.encode(text).ids, text
            compared += encoder.can_cut
    assert compared > 2000


@pytest.fixture(scope="module")
def checkpoint():
    return load_checkpoint(Source(SMOL))


def test_conversation_that_spells_control_tokens_and_is_rewritten(checkpoint):
    codec, rng, messages = Codec(checkpoint, 2**20), random.Random(0), []
    words = ["Read the file. " * 9, "<|im_end|>", "<|im_start|>user\n", " ", "\n", "<|", "é"]
    for turn in range(60):
        said = "".join(rng.choices(words[:1] if turn < 20 else words, k=6))
        messages.append({"role": ("user", "assistant")[turn % 2], "content": said})
        old = rng.choice(messages)
        old["content"] = old["content"][rng.randrange(9) :]
        text = checkpoint.template.render(codec.escape_messages(messages))
        assert codec.encode_all(text, add_special_tokens=False) == codec.encode(text)


def test_cache_holds_no_more_than_its_bytes(checkpoint):
    codec, limit = Codec(checkpoint, 2**17), 2**17
    tracemalloc.start()
    for i in range(60):
        text = "".join(f"<|im_start|>{i} {j} {'🦉 owl ' * 50}" for j in range(8))
        codec.encode_all(text, add_special_tokens=False, salt=f"salt {i}")
    del text
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert limit / 2 < held < limit * 1.1


def test_later_turn_tokenises_only_what_is_new_and_salts_share_nothing(transformers_server):
    def turn(messages, salt):
        names = ("endturn_cache_queries_total", "endturn_cache_hits_total")
        before = [transformers_server.metric(name, cache="tokens") for name in names]
        reply = transformers_server.chat(messages, cache_salt=salt, truncate_prompt_tokens=8)
        after = [transformers_server.metric(name, cache="tokens") for name in names]
        assert reply.usage.prompt_tokens == 8
        return (after[1] - before[1]) / (after[0] - before[0])

    history = [{"role": "user", "content": f"Step {i} is done. " * 20} for i in range(12)]
    assert turn(history[:-1], "one") == 0
    assert turn(history, "one") > 0.8
    assert turn(history, "other") == 0
