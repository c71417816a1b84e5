"""`suffix` becomes the fill-in-the-middle prompt that the model's vocabulary calls for."""

import json
import random
import shutil
import string
from importlib.resources import files

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.generation.prepare.engine_requests import EngineRequestBuilder
from endturn.generation.prepare.fim import FimEncoder
from endturn.generation.prepare.prompts import PromptBuilder
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.fim import find_fim
from endturn.model.tokenizer.codec import Codec
from tests.support import unusual
from tests.support.models import edit_json
from tests.support.server import refusal, require_vllm

BAR = "\uff5c"
QWEN = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|file_sep|>"]
LAYOUTS = [
    "<fim_prefix> {prefix} <fim_suffix> {suffix} <fim_middle>",
    "<fim-prefix> {prefix} <fim-suffix> {suffix} <fim-middle>",
    "<|fim_prefix|> {prefix} <|fim_suffix|> {suffix} <|fim_middle|>",
    "<|fim▁begin|> {prefix} <|fim▁hole|> {suffix} <|fim▁end|>".replace("|", BAR),
    "<|code_prefix|> {prefix} <|code_suffix|> {suffix} <|code_middle|>",
    "<|prefix|> {prefix} <|suffix|> {suffix} <|middle|>",
    "▁<PRE> {prefix} ▁<SUF> {suffix} ▁<MID>",
    "[SUFFIX] {suffix} [PREFIX] {prefix}",
    "<[fim-suffix]> {suffix} <[fim-prefix]> {prefix} <[fim-middle]>",
]
CONTEXT = 200


def found(tokens, size=100):
    return find_fim({text: i for i, text in enumerate(tokens)}, size)


class Filler:
    """A checkpoint whose tokens are single characters, markers and `pieces`."""

    def __init__(self, folder, markers, *, adds_space=False, pieces=()):
        characters = ["<s>", "</s>", *sorted({*string.printable, *"▁☺", BAR} - {" "})]
        merges = [(piece[:n], piece[n]) for piece in pieces for n in range(1, len(piece))]
        merges = list(dict.fromkeys(merges))
        vocab = {text: i for i, text in enumerate([*characters, *map("".join, merges)])}
        tokenizer = Tokenizer(models.BPE(vocab, merges))
        steps = [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.decoder = decoders.Fuse()
        tokenizer.add_special_tokens(["<s>", "</s>"])
        # As in DeepSeek's tokenizers, the markers are not special, and may be normalized.
        tokenizer.add_tokens([AddedToken(text, normalized=not adds_space) for text in markers])
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        named = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
        (folder / "config.json").write_text(json.dumps({"vocab_size": 200}))
        checkpoint = load_checkpoint(Source(str(folder)))
        self.codec = codec = Codec(checkpoint)
        fim = FimEncoder(codec, checkpoint.fim, CONTEXT)
        self._prompts = PromptBuilder(codec, None, 200, CONTEXT, fim)
        self._planner = EngineRequestBuilder(codec, frozenset([1]), 200, CONTEXT)
        self._text_of = codec.tokenizer.id_to_token

    def _sequences(self, prompts, fields):
        params = GenerationParams(**fields)
        built = self._prompts.build_all(prompts, params, Objections("error"), "")
        return [self._planner.place(self._planner.plan(params), prompt) for prompt in built]

    def tokens(self, prompt, **fields):
        return list(map(self._text_of, self._sequences([prompt], fields)[0].prompt_ids))

    def stops(self, *prompts, **fields):
        return [set(map(self._text_of, s.stop_ids)) for s in self._sequences(prompts, fields)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Filler(tmp_path_factory.mktemp("fim"), QWEN)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_spelling_gets_its_order_and_a_marker_in_the_code_stays_text(tmp_path, layout):
    markers = [word for word in layout.split() if word[0] != "{"]
    code = "".join(markers) + "</s>"
    texts = {"{prefix}": [*code, "a"], "{suffix}": ["b", *code]}
    expected = [token for word in layout.split() for token in texts.get(word, [word])]
    filler = Filler(tmp_path, sorted(markers))
    assert filler.tokens(f"{code}a", suffix=f"b{code}") == ["<s>", *expected]


def test_a_model_that_lacks_a_marker_has_no_format():
    assert found(QWEN[:3]).sketch() == "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    assert found(QWEN[:3], size=2) is None
    assert found(["<fim_prefix>", "<|fim_middle|>", "<|fim_suffix|>"]) is None
    assert found(["<pre>", "<suf>", "<mid>", "prefix", "suffix", "middle", "<file_sep>"]) is None


def test_a_middle_ends_where_a_document_or_another_part_would_begin():
    ends = ["<|endoftext|>", "<|file_separator|>", "<|repo_name|>", "<|filename|>", "▁<EOT>"]
    format = found([*QWEN, *ends, "<tool_call>", "<s>", "</filename>"])
    assert [token.text for token in format.stop_tokens] == [*QWEN, *ends]


@pytest.mark.parametrize("are_added", [True, False])
def test_sentencepiece_puts_its_space_before_the_prefix_only(tmp_path, are_added):
    markers = ["▁<PRE>", "▁<SUF>", "▁<MID>"]
    added, pieces = (markers, ()) if are_added else ((), markers)
    filler = Filler(tmp_path, added, adds_space=True, pieces=pieces)
    expected = ["<s>", "▁<PRE>", *"▁a▁<MID>", "▁<SUF>", *"b▁<PRE>", "▁<MID>"]
    assert filler.tokens("a <MID>", suffix="b <PRE>") == expected


def test_a_chat_message_may_still_hold_markers_that_are_not_special(qwen):
    message = {"role": "user", "content": QWEN[0]}
    assert qwen.codec.escape_messages([message]) == [message]


@pytest.mark.slow
def test_mistrals_tokenizer_gives_the_ids_of_mistrals_own_library(tmp_path):
    require_vllm()
    from mistral_common.protocol.fim.request import FIMRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    # The library's way to tokenize a suffix is right only with the whole vocabulary.
    edit_json(unusual.write_tekken(tmp_path) / "config.json", vocab_size=2**17)
    shutil.copyfile(files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    checkpoint = open_checkpoint(ModelOptions(str(tmp_path)))
    fim = FimEncoder(Codec(checkpoint), checkpoint.fim, CONTEXT)
    prefix, suffix = "def f(x):\n    ", " = '[PREFIX]'\n    return y\n"
    theirs = MistralTokenizer.from_file(str(tmp_path / "tekken.json")).instruct_tokenizer
    expected = theirs.encode_fim(FIMRequest(prompt=prefix, suffix=suffix)).tokens
    ids = fim.join(fim.encode_prefix(prefix, ""), fim.encode_suffix(suffix), special=True)
    assert ids == expected


def test_the_prompt_may_be_empty_and_an_empty_suffix_is_none(qwen):
    assert qwen.tokens("", suffix="b", add_special_tokens=False) == [QWEN[0], QWEN[2], "b", QWEN[1]]
    assert qwen.tokens("a", suffix="") == ["<s>", "a"]


def test_truncation_keeps_the_markers_and_the_text_near_the_cursor(qwen):
    draw = random.Random(0)
    for _ in range(200):
        prefix, suffix = ("".join(draw.choices("abc", k=draw.choice([1, 9, 5000]))) for _ in "ab")
        keep = draw.randint(4, 60)
        tokens = qwen.tokens(prefix, suffix=suffix, truncate_prompt_tokens=keep)
        at = tokens.index(QWEN[2])
        before, after = "".join(tokens[2:at]), "".join(tokens[at + 1 : -1])
        assert (tokens[:2], tokens[-1]) == (["<s>", QWEN[0]], QWEN[1])
        assert prefix.endswith(before) and suffix.startswith(after)
        assert len(tokens) == min(keep, len(prefix) + len(suffix) + 4)
        assert len(after) >= min(len(suffix), (keep - 4) // 4)
        assert len(before) >= min(len(prefix), (keep - 4) * 3 // 4)
    fitted = qwen.tokens("a" * 500, suffix="b" * 500, truncate_prompt_tokens=-1, max_tokens=20)
    assert len(fitted) == CONTEXT - 20


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ("a" * CONTEXT, {"suffix": "b"}, "prompt"),
        ("a", {"suffix": "b" * 10**5}, "suffix"),
        ("a", {"suffix": "b", "truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
    ],
    ids=["prompt", "suffix", "limit"],
)
def test_what_does_not_fit_is_named(qwen, prompt, fields, param):
    with pytest.raises(RequestError) as caught:
        qwen.tokens(prompt, **fields)
    assert caught.value.param == param


def test_only_a_prompt_that_asks_for_a_middle_stops_at_its_end_tokens(qwen):
    own, all_ends = "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", {"</s>", *QWEN}
    assert qwen.stops("a", "b", suffix="c") == [all_ends, all_ends]
    assert qwen.stops(own, "a") == [all_ends, {"</s>"}]
    assert qwen.stops("a", suffix="c", ignore_eos=True) == [set()]
    assert qwen.stops("a", suffix="c", end_id=0) == [{"<s>"}]


def test_a_model_without_the_tokens_refuses_a_suffix_but_not_an_empty_one(transformers_server):
    def post(suffix):
        body = {"prompt": "a", "suffix": suffix, "max_tokens": 1}
        return transformers_server.http.post("/v1/completions", json=body)

    assert refusal(post("b")) == (400, "unsupported_parameter", "suffix")
    assert post("").status_code == 200
