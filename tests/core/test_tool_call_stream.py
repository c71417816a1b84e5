"""However a call's text is cut up, clients get the same arguments, and never too early."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.core.chunk import Chunk
from endturn.core.tool_call_stream import CallStream

PIECES = ["a", " ", "}", "é", r"\\", r"\"", r"\n", r"\ud83e", r"\uDD8A", r"\u00e9", "ud83e"]
TEXTS = st.lists(st.sampled_from(PIECES)).map(lambda p: '{"a": {"b": "' + "".join(p) + '"}} ')
CUTS = st.lists(st.integers(0, 80)).map(sorted)


def write(text, cuts):
    stream, chunk = CallStream(), Chunk(0, "", [])
    stream.begin("id", "name")
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        stream.extend(chunk, text[start:end])
    return stream, chunk


def sent(chunk):
    return "".join(step.arguments for step in chunk.call_deltas or ())


@given(TEXTS, CUTS)
def test_fragments_add_up_and_only_half_pairs_are_replaced(text, cuts):
    stream, chunk = write(text, cuts)
    stream.end(chunk)
    value = json.loads(text)["a"]["b"].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert sent(chunk) == stream.whole[0].arguments
    assert json.loads(sent(chunk)) == {"a": {"b": value}}


@given(TEXTS, CUTS, st.integers(0, 80))
def test_abandoned_call_is_never_json_and_shown_only_past_a_key(text, cuts, length):
    stream, chunk = write(text[:length], cuts)
    stream.abandon(chunk)
    assert bool(chunk.call_deltas) == (":" in sent(chunk)) and not stream.whole
    with pytest.raises(json.JSONDecodeError):
        json.loads(sent(chunk))
