"""What endturn reads from a GGUF file, and how it finds one."""

import json

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from endturn.core.errors import SetupError
from endturn.model.checkpoint import Overrides, load_checkpoint
from endturn.model.files import Source, fetch_gguf
from tests.support import models
from tests.support.effects import check_effect
from tests.support.gguf import convert, serve_gguf
from tests.support.server import endturn

PIECES = ["\N{LOWER ONE EIGHTH BLOCK}", "a", "b", "ab"]
FIRST_BYTE = 3


def sentencepiece(writer):
    kind = gguf.TokenType
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([-float(i) for i in range(len(tokens))])
    writer.add_token_types(
        [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256, *[kind.NORMAL] * len(PIECES)]
    )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def test_text_has_the_ids_of_the_original_tokenizer_json(tiny_gguf, stale_checkpoint):
    # AutoTokenizer is no reference: it replaces the file's rule for digits with its own.
    original = Tokenizer.from_file(str(stale_checkpoint / "tokenizer.json"))
    rebuilt = load_checkpoint(Source(str(tiny_gguf))).tokenizer

    @given(st.text() | st.text(" \n\t0129.,'sa\N{OWL}\N{SUPERSCRIPT TWO}"))
    def check(text):
        assert rebuilt.encode(f"<|im_start|>{text}") == original.encode(f"<|im_start|>{text}").ids

    check()


def test_inspect_shows_where_each_stop_token_is_from(stale_gguf):
    report = json.loads(endturn("inspect", stale_gguf, "--json").stdout)
    assert [(token["text"], token["sources"]) for token in report["stop_tokens"]] == [
        ("<|endoftext|>", ["tokenizer", "config"]),
        ("<|im_end|>", ["chat_template"]),
    ]
    assert (report["context_length"], report["has_chat_template"]) == (8192, True)


def test_metadata_is_enough_for_end_tokens_and_defaults(tiny_checkpoint, tmp_path):
    metadata = {"tokenizer.ggml.eot_token_id": 7, "general.sampling.temp": 0.7}
    path = convert(tiny_checkpoint, tmp_path / "model.gguf", metadata=metadata)
    with path.open("r+b") as file:
        file.truncate(3 * 2**20)  # This cuts off the weights.
    checkpoint = load_checkpoint(Source(str(path)))
    assert [token.id for token in checkpoint.end_tokens] == [models.END_OF_TURN, 7]
    assert checkpoint.sampling_defaults == {"temperature": 0.7}


def test_tokenizer_flag_replaces_the_files(tiny_gguf, tmp_path):
    folder = models.add_bos(models.copy_smol(tmp_path, weights=False))
    checkpoint = load_checkpoint(Source(str(tiny_gguf)), Overrides(tokenizer=Source(str(folder))))
    assert checkpoint.tokenizer.encode(" cat") == [models.START_OF_TURN, models.CAT]


@pytest.mark.slow
def test_sentencepiece_file_has_its_bos_and_streams_its_byte_tokens(tmp_path):
    folder = models.write_tiny(tmp_path, vocab_size=FIRST_BYTE + 256 + len(PIECES))
    with serve_gguf(convert(folder, tmp_path / "model.gguf", vocabulary=sentencepiece)) as server:
        check_effect(server, "add_special_tokens")
        for token in (FIRST_BYTE + 0xF0, FIRST_BYTE + 0x80):
            reply = server.complete("ab", return_token_ids=True, **models.force(token))
            assert reply.choices[0].token_ids == [token] * 8


@pytest.mark.parametrize("content", [b"", b"not a model", b"GGUF\x03\0\0\0" + b"\x01" * 20])
def test_broken_file_is_named(tmp_path, content):
    (path := tmp_path / "broken.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=r"broken\.gguf' is not a readable GGUF file"):
        load_checkpoint(Source(str(path)))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """A repository as an earlier download left it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repo, commit = tmp_path / "models--owner--m-GGUF", "0" * 40
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    names = ["m-Q4_K_M", "m-UD-Q4_K_M", "m-BF16", "my-model.f16", "mmproj-F16"]
    for name in [*names, "Q8_0/m-Q8_0-00002-of-00002", "Q8_0/m-Q8_0-00001-of-00002"]:
        path = repo / "snapshots" / commit / f"{name}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return str(tmp_path)


@pytest.mark.parametrize(
    ("quant", "name"),
    [("q4_k_m", "m-Q4_K_M"), ("F16", "my-model.f16"), ("Q8_0", "m-Q8_0-00001-of-00002")],
)
def test_quantisation_picks_its_file(hub_cache, quant, name):
    assert fetch_gguf(Source(f"owner/m-GGUF:{quant}", cache_dir=hub_cache)).stem == name


def test_quantisation_that_the_repository_lacks_is_named(hub_cache):
    with pytest.raises(SetupError, match="no GGUF file for the quantisation 'Q4'"):
        fetch_gguf(Source("owner/m-GGUF:Q4", cache_dir=hub_cache))
