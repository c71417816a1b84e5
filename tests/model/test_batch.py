"""fastokens is used only where it gives the ids of `tokenizers`, and it remembers no text."""

import json
import random
import sys
from importlib.resources import files
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.tokenizer import batch
from endturn.model.tokenizer.batch import SAMPLES, BatchEncoder
from endturn.model.tokenizer.codec import Codec
from endturn.model.tokenizer.conversion import from_mistral
from tests.support.models import GRANITE, MINILM, SMOL

pytest.importorskip("fastokens")

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The patterns of families whose own tokenizers the tests do not have. They get Granite's merges.
PATTERNS = {
    "qwen2": [rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"],
    "qwen3.5": [
        rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
    ],
    "o200k": [
        rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
    ],
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
        "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
WORDS = [
    *" ".join(SAMPLES).split(),
    *" \t\r\n\x0b\x0c\x1c\x85\xa0\u180e\u2003\u2028\u3000\u200b\u200d\ufeff\0\x04\x7f/'" * 3,
    *("'s", "'S", "'ll", "'Re", "'\u017f", "\u212a", "\u0130", "\u01c5", "\u02b0", "ß", "ﬁ", "A"),
    *("\u0301", "\u0338", "\u0323\u0307", "\u06e0\u07fd", "\u1100\u1161\u11a8", "\u212b", "ー"),
    *("1", "1234", "٣", "²", "Ⅷ", "\u3007", "\U0010ffff", "\ue000", "\ufffd", "<|", "|>", "_"),
    *("  ", "\r\n", " " * 70, "\n" * 70, "a" * 70, "=" * 70, "7" * 70, "語" * 30),
]


def from_hub(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def split_by(patterns, tokenizer):
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return tokenizer


def load(family):
    if family == "tekken":
        tekken = pytest.importorskip("mistral_common.tokens.tokenizers.tekken")
        path = files("mistral_common") / "data/tekken_240911.json"
        return from_mistral(tekken.Tekkenizer.from_file(path)).backend_tokenizer
    tokenizer = from_hub(GRANITE)
    if family == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return split_by(PATTERNS[family], tokenizer) if family in PATTERNS else tokenizer


def small(**changes):
    """Return SmolLM2's tokenizer with few merges, which loads in no time."""
    spec = json.loads(Path(hf_hub_download(SMOL, "tokenizer.json")).read_bytes())
    vocab = {text: i for text, i in spec["model"]["vocab"].items() if i < 1000}
    merges = [each for each in spec["model"]["merges"] if "".join(each).replace(" ", "") in vocab]
    spec["model"] |= {"vocab": vocab, "merges": merges, **changes}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def assert_same_ids(encoder, tokenizer, texts, special=False):
    # The private method cannot fall back on `tokenizers`, which would make the check pass.
    found = encoder._with_fastokens(texts, special)
    expected = tokenizer.encode_batch_fast(texts, add_special_tokens=special)
    assert [t for t, ids, e in zip(texts, found, expected, strict=True) if ids != e.ids] == []


# Converting Mistral's tokenizer takes several seconds.
TEKKEN = pytest.param("tekken", marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=["gpt2", "cl100k", *PATTERNS, TEKKEN])
def family(request):
    tokenizer = load(request.param)
    encoder = BatchEncoder(tokenizer, tries_fastokens=True)
    assert encoder.has_fastokens
    return encoder, tokenizer


def test_odd_text_has_the_same_ids(family):
    rng = random.Random(0)
    added = [token.content for token in family[1].get_added_tokens_decoder().values()][:8]
    texts = []
    for size in [*range(40)] * 25 + [3000] * 2:
        anything = [chr(rng.choice((rng.randrange(0xD800), rng.randrange(0xE000, 0x20000))))]
        words = [*WORDS, *added, *anything * 20]
        words = [word for word in words if word.isascii()] if rng.random() < 0.3 else words
        texts.append("".join(rng.choices(words, k=size)))
    assert_same_ids(*family, [*texts, Path(random.__file__).read_text()])
    assert_same_ids(*family, texts[:40], special=True)


@pytest.mark.slow
def test_every_character_has_the_same_ids(family):
    # The other planes hold only private and unassigned characters.
    points = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]
    for start in range(0, len(points), 2**15):
        characters = map(chr, points[start : start + 2**15])
        assert_same_ids(*family, [f"{c}'s A{c}b  {c}123" for c in characters])


def test_added_tokens_of_any_kind_have_the_same_ids():
    rng, plain, compared = random.Random(0), small().to_str(), 0
    contents = ["<|end|>", "<|end|>\n", "</s>", "_go", "end", "a<", "é", "e\u0301!", "\n</s>"]
    words = [*contents, *"ab <>|\n\t_1", "\u0338", "\u3000", "\u0301", "語"]
    for _ in range(100):
        tokenizer = Tokenizer.from_str(plain)
        tokenizer.normalizer = rng.choice([None, normalizers.NFC(), normalizers.Sequence([])])
        flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
        tokenizer.add_tokens(
            [
                AddedToken(text, **{flag: rng.random() < 0.2 for flag in flags})
                for text in rng.sample(contents, 3)
            ]
        )
        if (encoder := BatchEncoder(tokenizer, tries_fastokens=True)).has_fastokens:
            texts = ["".join(rng.choices(words, k=12)) for _ in range(100)]
            assert_same_ids(encoder, tokenizer, texts)
            compared += 1
    assert compared > 50


def with_steps(**steps):
    tokenizer = small()
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    return tokenizer


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_hub(MINILM),
        lambda: small(dropout=0.1),
        lambda: split_by([r" ?\w+|[^\w\s]+|\s+"], small()),
        lambda: split_by([r"\d", *PATTERNS["qwen2"]], small()),
        lambda: with_steps(normalizer=normalizers.Lowercase()),
        lambda: with_steps(pre_tokenizer=pre_tokenizers.Metaspace()),
        lambda: with_steps(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda: with_steps(pre_tokenizer=pre_tokenizers.Sequence([small().pre_tokenizer])),
    ],
)
def test_other_tokenizers_are_left_to_their_own_library(make):
    assert not BatchEncoder(make(), tries_fastokens=True).has_fastokens


def test_copy_that_differs_fails_the_check_at_start_up():
    tokenizer = small()
    assert BatchEncoder(tokenizer, tries_fastokens=True).has_fastokens
    tokenizer.encode_special_tokens = True  # The copy is made from JSON, which omits this setting.
    assert not BatchEncoder(tokenizer, tries_fastokens=True).has_fastokens


def test_long_text_is_tokenized_where_fastokens_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    tokenizer, text = small(), "The cat. " * 3000
    encoder = BatchEncoder(tokenizer, tries_fastokens=True)
    assert (encoder.has_fastokens, encoder.encode([text])) == (False, [tokenizer.encode(text).ids])


def test_byte_that_the_vocabulary_lacks_is_skipped_as_in_a_short_text():
    tokenizer, text = small(), "The cat. " * 3000
    encoder = BatchEncoder(tokenizer, tries_fastokens=True)
    assert encoder.has_fastokens
    assert encoder.encode([text + "\x04"]) == [tokenizer.encode(text).ids]


def test_words_are_not_remembered():
    encoder, rng = BatchEncoder(small(), tries_fastokens=True), random.Random(0)
    to_letters = bytes(97 + i % 26 for i in range(256))

    def resident_after(calls):
        for _ in range(calls):
            words = [rng.randbytes(1000).translate(to_letters).decode() for _ in range(200)]
            encoder.encode([" ".join(words)])
        return psutil.Process().memory_info().rss

    before = resident_after(10)
    # The words and their ids would take 80 MB.
    assert resident_after(100) - before < 30 * 2**20


def test_long_conversation_has_the_same_ids_with_and_without_quoted_control_tokens():
    checkpoint = load_checkpoint(Source(SMOL))
    fast, plain = Codec(checkpoint, 2**22, tries_fastokens=True), Codec(checkpoint)
    assert fast._plain.has_fastokens
    source = Path(random.__file__).read_text()
    assert len(source) > batch._MIN_FAST_LENGTH
    messages = [{"role": "user", "content": source[i : i + 999]} for i in range(0, 25000, 999)]
    for last in ("Go on.", "Say <|im_end|>."):
        messages.append({"role": "user", "content": last})
        found, expected = (
            codec.encode_all(
                checkpoint.template.render(codec.escape_messages(messages)),
                add_special_tokens=False,
            )
            for codec in (fast, plain)
        )
        assert found == expected
