"""The first promise: generation ends where the model ends its turn."""

import pytest

from tests.support.models import CAT, END_OF_TEXT, END_OF_TURN, force
from tests.support.server import Server

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def stale_transformers(stale_checkpoint):
    with Server(stale_checkpoint) as server:
        yield server


@pytest.fixture(params=["stale_transformers", "vllm_server"])
def stale(request):
    return request.getfixturevalue(request.param)


def outcome(server, stream, **fields):
    """The text, the finish reason, the stop reason and the token count."""
    if not stream:
        reply = server.chat(**fields)
        [choice] = reply.choices
        text, usage = choice.message.content, reply.usage
    else:
        *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **fields)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        choice, usage = chunks[-1].choices[0], last.usage
    return text, choice.finish_reason, choice.stop_reason, usage.completion_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_answer_ends_when_only_the_template_knows_the_end_token(stale, stream):
    got = outcome(stale, stream, content=QUESTION, max_tokens=100)
    assert got == ("The capital of France is Paris.", "stop", None, 8)


def test_text_completion_ends_on_the_templates_token_too(stale):
    [choice] = stale.complete(**force(END_OF_TURN)).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_declared_end_token_still_stops(stale):
    assert outcome(stale, False, **force(END_OF_TEXT)) == ("", "stop", None, 1)


@pytest.mark.parametrize("token", [END_OF_TEXT, END_OF_TURN])
def test_ignore_eos_switches_off_declared_and_derived_tokens(stale, token):
    assert outcome(stale, False, ignore_eos=True, **force(token)) == ("", "length", None, 8)


def test_grammar_ends_on_the_templates_token(stale):
    got = outcome(stale, False, structured_outputs={"choice": ["Paris"]}, **force(END_OF_TURN))
    assert got[:2] == ("Paris", "stop")


def test_beams_end_on_the_templates_token(stale):
    got = outcome(stale, False, content=QUESTION, max_tokens=16, beam_width=2, early_stopping=True)
    assert got[:2] == ("The capital of France is Paris.", "stop")


CASES = {
    "an empty stop list keeps the end tokens": (
        {"stop": [], **force(END_OF_TURN)},
        ("", "stop", None, 1),
    ),
    "stop ids add to the end tokens": (
        {"stop_token_ids": [CAT], **force(END_OF_TURN)},
        ("", "stop", None, 1),
    ),
    "stop ids survive ignore_eos": (
        {"stop_token_ids": [CAT], "ignore_eos": True, **force(CAT)},
        ("", "stop", CAT, 1),
    ),
    "a stop string spans two tokens": (
        {"stop": ["at ca"], **force(CAT)},
        (" c", "stop", "at ca", 2),
    ),
    "held-back text is released at the end": (
        {"stop": ["cat!"], "max_tokens": 2, **force(CAT)},
        (" cat cat", "length", None, 2),
    ),
    "min_tokens holds a stop string back": (
        {"stop": "cat", "min_tokens": 2, **force(CAT)},
        (" cat cat ", "stop", "cat", 3),
    ),
    "the end token is never text": (
        {"include_stop_str_in_output": True, "skip_special_tokens": False, **force(END_OF_TURN)},
        ("", "stop", None, 1),
    ),
    "a caller's stop token can be kept": (
        {"include_stop_str_in_output": True, "stop_token_ids": [CAT], **force(CAT)},
        (" cat", "stop", CAT, 1),
    ),
    "more than four stop strings": (
        {"stop": ["a1", "a2", "a3", "a4", "a5", "cat"], **force(CAT)},
        (" ", "stop", "cat", 1),
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_stopping_rule(server, case, stream):
    fields, expected = CASES[case]
    assert outcome(server, stream, **fields) == expected
