"""A thought is measured the same however its markers are split into tokens."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from endturn.generation.decode.thought_meter import ThoughtMeter
from endturn.model.formats import ReasoningFormat

THINK = ReasoningFormat("think", "<think>", "</think>")
CHANNELS = ReasoningFormat("channels", "<analysis>", "<end>", reopen="<start>")


def splits(text):
    cuts = st.sets(st.integers(1, len(text) - 1)).map(lambda inner: [0, *sorted(inner), len(text)])
    return cuts.map(lambda places: [text[a:b] for a, b in pairwise(places)])


def admitted(format, budget, pieces, is_open=False):
    meter = ThoughtMeter(format, budget, is_open=is_open)
    return next((i for i, piece in enumerate(pieces) if not meter.admits(piece)), len(pieces))


@given(splits("\n<think>"), st.integers(0, 5))
def test_budget_starts_after_the_opening(opening, budget):
    assert admitted(THINK, budget, [*opening, *["hm "] * 9]) == len(opening) + budget


@given(splits("</think>"))
def test_a_close_that_began_in_time_is_finished_and_the_answer_is_free(closing):
    pieces = ["hm", *closing, "<think>", *["word"] * 9]
    assert admitted(THINK, 2, pieces, is_open=True) == len(pieces)


def test_what_only_looks_like_a_close_buys_no_time():
    assert admitted(THINK, 2, ["<"] * 9, is_open=True) == 2


def test_a_marker_inside_an_answer_opens_nothing():
    assert admitted(THINK, 0, ["Use ", "<think>", " tags"]) == 3


def test_several_thoughts_share_the_budget():
    pieces = ["<analysis>", "a", "b", "<end>", "<start>", "<analysis>", "c", "d"]
    assert admitted(CHANNELS, 3, pieces) == 7
