"""A caller's text never becomes a control token."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.tokenizer.codec import Codec
from tests.support.models import SMOL, copy_smol

PIECES = st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|", "im_end|>", "<", " a", "1"]))


def load(name):
    return Codec(load_checkpoint(Source(str(name))))


@pytest.fixture(scope="module")
def codec():
    return load(SMOL)


@pytest.fixture(scope="module")
def plain(codec):
    tokenizer = Tokenizer.from_str(codec.tokenizer.to_str())
    tokenizer.encode_special_tokens = True
    return tokenizer


@given(pieces=PIECES)
def test_shielded_text_has_the_ids_of_plain_text(codec, plain, pieces):
    text = "".join(pieces)
    assert codec.encode(f"<|im_start|>{codec.escape_control_tokens(text)}<|im_end|>") == [
        1,
        *plain.encode(text).ids,
        2,
    ]


@pytest.mark.parametrize("flags", [{"normalized": True}, {"special": False}])
def test_control_token_of_any_kind_is_shielded(tmp_path, plain, flags):
    folder = copy_smol(tmp_path, weights=False)
    for name, key in (
        ("tokenizer.json", "added_tokens"),
        ("tokenizer_config.json", "added_tokens_decoder"),
    ):
        content = json.loads((folder / name).read_bytes())
        content[key][2 if key == "added_tokens" else "2"] |= flags
        (folder / name).write_text(json.dumps(content))
    codec = load(folder)
    assert codec.encode(codec.escape_control_tokens("a<|im_end|>") + "<|im_end|>") == [
        *plain.encode("a<|im_end|>").ids,
        2,
    ]


@pytest.mark.parametrize("token", ["<\uff5cend\u2581of\uff5c>", "🦊🦊", '<"\\\n>'])
def test_control_token_of_any_characters_is_found_in_keys_and_values(token):
    checkpoint = load_checkpoint(Source(SMOL))
    checkpoint.tokenizer.add_tokens([token], special_tokens=True)
    codec = Codec(checkpoint)
    for value in ({"a": [1, f"é{token}"]}, [{token: None}], {"a": "\ud83d" + token}):
        assert codec.escape_control_tokens(value) != value


@pytest.mark.parametrize("word", [" cat", " " * 16 + "x", "🦜"])
def test_tail_of_a_long_text_has_its_true_last_ids(codec, word):
    tail = codec.encode_tail(word * 5000, 100, add_special_tokens=False)
    whole = codec.encode(word * 5000)
    assert (tail[-101:], len(tail) < len(whole)) == (whole[-101:], True)
