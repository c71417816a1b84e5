"""Reasoning is measured the same however its markers are split into tokens."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.generation.decode.parsing import ReplyParser
from endturn.generation.run.reasoning_budget import ReasoningMeter
from endturn.model.formats.output import ReasoningFormat
from tests.support.formats import detect, shared_template
from tests.support.shared import needs_shared

THINK = ReasoningFormat("think", "<think>", "</think>")
CHANNELS = ReasoningFormat("channels", "<analysis>", "<end>", reopen="<start>")


def splits(text):
    cuts = st.sets(st.integers(1, len(text) - 1)).map(lambda inner: [0, *sorted(inner), len(text)])
    return cuts.map(lambda places: [text[a:b] for a, b in pairwise(places)])


def admitted(format, budget, pieces, is_open=False, tokens=None):
    meter = ReasoningMeter(format, budget, is_open=is_open, tokens=tokens)
    return next((i for i, piece in enumerate(pieces) if not meter.admits(piece)), len(pieces))


@given(splits("\n<think>"), st.integers(0, 5))
def test_budget_starts_after_the_opening(opening, budget):
    assert admitted(THINK, budget, [*opening, *["hm "] * 9]) == len(opening) + budget


@given(splits("</think>"))
def test_a_close_that_began_in_time_is_finished_and_the_answer_is_free(closing):
    pieces = ["hm", *closing, "<think>", *["word"] * 9]
    assert admitted(THINK, 2, pieces, is_open=True) == len(pieces)


@pytest.mark.parametrize(
    ("marker", "is_quoted"),
    [
        (["</", "think", ">"], True),
        ([" `", "</think>", "`"], True),
        (["</think>"], False),
        ([" `", "</think>", "\n"], False),
        (["`x", "`", "</think>", "`"], False),
    ],
)
def test_a_quoted_close_does_not_stop_the_count(marker, is_quoted):
    pieces = ["<think>", "hm", *marker, *[" hm"] * 20]
    count = admitted(THINK, 8, pieces, tokens=re.compile("</?think>"))
    assert count <= 10 if is_quoted else count == len(pieces)


def test_what_only_looks_like_a_close_buys_no_time():
    assert admitted(THINK, 2, ["<"] * 9, is_open=True) == 2


def test_a_marker_inside_an_answer_opens_nothing():
    assert admitted(THINK, 0, ["Use ", "<think>", " tags"]) == 3


def test_several_reasoning_blocks_share_the_budget():
    pieces = ["<analysis>", "a", "b", "<end>", "<start>", "<analysis>", "c", "d"]
    assert admitted(CHANNELS, 3, pieces) == 7
    assert admitted(CHANNELS, 3, pieces, tokens=re.compile(r"<\w+>")) == 7


@needs_shared
@pytest.mark.parametrize("case", ["command-r7b", "gemma4", "glm4.5", "gpt-oss", "qwen3"])
def test_a_real_formats_closing_leads_from_the_reasoning_to_the_answer(case):
    format = detect(shared_template(case))
    opening = format.reasoning.open.strip()
    assert admitted(format.reasoning, 2, [opening, "\n", "hm", "hm"]) == 3
    parser = ReplyParser(format, "", [], None)
    pieces = [opening, "\n", "hm", format.end_of_reasoning(to_answer=True), "Yes."]
    parts = [*map(parser.feed, pieces), parser.finish(cut_off=False)]
    assert "".join(part.reasoning for part in parts).strip() == "hm"
    assert "".join(part.content for part in parts) == "Yes."
