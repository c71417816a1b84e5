"""However an engine groups its tokens, the text is the same, and it is the right text."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from endturn.core.chunk import Usage, join_chunks
from endturn.core.params import GenerationParams
from endturn.engines.base import Delta
from endturn.generation.decode.choice import ChoiceContext, ChoiceDecoder
from endturn.generation.decode.detokenizer import Detokenizer
from endturn.generation.decode.stop_strings import StopStrings
from endturn.generation.prepare.prompts import Prompt
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.tokenizer.codec import Codec
from tests.support.models import CAT, END_OF_TURN, SMOL

# Words, a special token, and lone bytes that may or may not join into characters.
TOKENS = st.lists(
    st.sampled_from([CAT, 81, 82, 198, 216, 1, 10813, 116, 246, 168, 237]), min_size=1
)
TEXTS = st.text("ab c\né🦜", max_size=40)
STOPS = st.lists(st.text("ab c\né🦜t", min_size=1, max_size=4), max_size=3)


@pytest.fixture(scope="module")
def codec():
    return Codec(load_checkpoint(Source(SMOL)))


def run(codec, groups, finish, **fields):
    usage = Usage()
    params = GenerationParams(**fields)
    context = ChoiceContext(
        codec, None, params, Prompt([CAT]), frozenset([END_OF_TURN]), usage, 0, None
    )
    choice, chunks = ChoiceDecoder(context, 0, counts_prompt=True), []
    for i, group in enumerate(groups, start=1):
        chunks.append(choice.take(Delta(list(group), finish if i == len(groups) else None)))
        if chunks[-1].finish_reason:
            break
    return join_chunks(chunks), usage


def split(data, items):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(items)))) | {0, len(items)})
    return [items[a:b] for a, b in pairwise(cuts)]


@settings(max_examples=400)
@given(data=st.data(), ended=st.booleans(), stop=STOPS, keep=st.booleans(), skip=st.booleans())
def test_streamed_text_equals_unstreamed_text(codec, data, ended, stop, keep, skip):
    ids = data.draw(TOKENS | TEXTS.filter(bool).map(codec.encode)) + [END_OF_TURN] * ended
    finish = "stop" if ended else "length"
    fields = {"stop": stop, "include_stop_str_in_output": keep, "skip_special_tokens": skip}
    assert run(codec, split(data, ids), finish, **fields) == run(codec, [ids], finish, **fields)


@given(ids=TOKENS)
def test_text_is_what_the_tokenizer_decodes(codec, ids):
    whole, _ = run(codec, [[i] for i in ids], "length")
    assert whole.text == codec.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Here a token's text depends on its place: the first one loses its space."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["</s>", "▁a", "b", "▁", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(pieces)}))
    return Codec(load_checkpoint(Source(str(folder))))


@given(
    prompt=st.sampled_from([[], [2], [1, 4, 5]]),
    pieces=st.lists(st.sampled_from([[1], [2], [3], [4, 5]])),
)
def test_text_continues_the_prompts(sentencepiece, prompt, pieces):
    ids = [token_id for piece in pieces for token_id in piece]
    detokenizer = Detokenizer(sentencepiece, prompt, hidden=frozenset())
    text = "".join(map(detokenizer.step, ids)) + detokenizer.flush()
    assert sentencepiece.decode(prompt) + text == sentencepiece.decode(prompt + ids)


@settings(max_examples=400)
@given(data=st.data(), text=TEXTS, stop=STOPS.filter(bool))
def test_text_ends_before_the_first_stop_string_to_complete(data, text, stop):
    stops, sent = StopStrings(tuple(stop)), ""
    for piece in split(data, text):
        sent += "" if stops.match else stops.feed(piece)
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stop))]
    if ends:
        assert sent + stops.match == text[: ends[0]]
    else:
        assert (sent + stops.flush(), stops.match) == (text, None)
