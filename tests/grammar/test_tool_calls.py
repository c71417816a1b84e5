import functools
import json
import random

import pytest
import xgrammar
from jsonschema import validate
from transformers import AutoTokenizer
from xgrammar.testing import _is_grammar_accept_string as accepts

from endturn.grammar.constraint import Constraint, UnenforceableError
from endturn.model.formats.named import TOOL_FORMATS
from tests.support.formats import CHATML_TOOLS, UNKNOWN_CALLS, detect, response_template
from tests.support.parsing import CALL, named, parse_pieces
from tests.support.shared import materialize, needs_shared
from tests.support.tool_grammar import SCHEMAS, WALKER, constrain, grammar, tools

REASONING = {"harmony": "harmony", "command": "command", "gemma4": "gemma4"}


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("name", [format.name for format in TOOL_FORMATS])
def test_whatever_a_forced_model_writes_is_a_call_that_fits(name, parallel):
    format = named(name, REASONING.get(name, "think"))
    offered = tools(*SCHEMAS)
    ebnf = grammar(format, tools=offered, tool_choice="required", parallel=parallel)
    called = set()
    for text in WALKER.texts(ebnf, random.Random(0), 30, limit=600):
        _, content, calls = parse_pieces(format, [text], tools=offered)
        assert (content, bool(calls)) == ("", True), text
        assert parallel or len(calls) == 1
        for tool, arguments in calls:
            validate(arguments, SCHEMAS[tool])
            called.add(tool)
    assert len(called) >= 3


@pytest.mark.parametrize("name", [format.name for format in TOOL_FORMATS])
def test_a_strict_tool_leaves_the_choice_free_but_not_the_arguments(name):
    format = named(name, REASONING.get(name))
    ebnf = grammar(format, tools=tools("f", strict=True))
    assert accepts(ebnf, format.framing.answer_open + "Just text.")
    for text in WALKER.texts(ebnf, random.Random(0), 20, limit=300):
        for _, arguments in parse_pieces(format, [text], tools=tools("f"))[2]:
            validate(arguments, SCHEMAS["f"])


def test_without_parallel_calls_text_may_lead_to_one_call():
    ebnf = grammar(named("hermes"), parallel=False)
    texts = f"So:\n{CALL}", f"{CALL}\n{CALL}", CALL.replace("3", '"3"')
    assert [accepts(ebnf, text) for text in texts] == [True, False, False]


def test_nothing_is_enforced_unless_asked():
    format = named("hermes", "think")
    assert constrain(format) is None
    assert constrain(format, tool_choice="none", parallel=False) is None


ANSWERS = [
    Constraint("json", {"type": "integer"}, "field"),
    Constraint("regex", r"\d+", "field"),
    Constraint("choice", ["12", "13"], "field"),
    Constraint("grammar", 'start: "12"', "field"),
    Constraint("structural_tag", {"format": {"type": "const_string", "value": "12"}}, "field"),
]


@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: answer.kind)
def test_a_constraint_applies_to_the_answer_and_not_the_reasoning(answer):
    format = named("hermes", "think")
    optional, opened = (grammar(format, p, tools=[], answer=answer) for p in ("", "<think>\n"))
    texts = "12", "<think>Hm.</think>\n\n12", "Hm.</think>12", "<think>Hm.</think>Twelve"
    assert [accepts(optional, text) for text in texts] == [True, True, False, False]
    assert [accepts(opened, text) for text in texts] == [False, True, True, False]
    assert constrain(format, "</think>", tools=[], answer=answer) is answer


def test_with_tools_and_an_answer_format_the_model_gives_either():
    ebnf = grammar(named("hermes"), answer=ANSWERS[0])
    assert [accepts(ebnf, text) for text in ("12", CALL, "Twelve")] == [True, True, False]


def test_calls_that_can_only_be_read_are_not_promised():
    format = detect(UNKNOWN_CALLS, response_template("<do>", "</do>"))
    assert constrain(format) is None
    with pytest.raises(UnenforceableError, match="has no grammar"):
        constrain(format, tool_choice="required")


def can_write(tokenizer, format, text, end_token):
    """Whether an engine's mask allows each of the text's own tokens, and then the end token."""
    vocabulary = vocabulary_of(tokenizer)
    ebnf = grammar(format, vocabulary=vocabulary, tool_choice="required")
    compiled = xgrammar.GrammarCompiler(vocabulary, max_threads=1).compile_grammar(ebnf)
    end = tokenizer.convert_tokens_to_ids(end_token)
    matcher = xgrammar.GrammarMatcher(compiled, override_stop_tokens=[end])
    mask = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)
    for token in [*tokenizer.encode(text, add_special_tokens=False), end]:
        matcher.fill_next_token_bitmask(mask)
        if not (mask[0, token // 32].item() >> token % 32 & 1 and matcher.accept_token(token)):
            return False
    return matcher.is_terminated()


vocabulary_of = functools.cache(xgrammar.TokenizerInfo.from_huggingface)


def test_markers_work_as_plain_text_as_special_tokens_and_as_end_tokens():
    load = functools.partial(AutoTokenizer.from_pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct")
    plain, special = load(), load()
    special.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    format = detect(CHATML_TOOLS)
    assert can_write(plain, format, CALL, "<|im_end|>")
    assert can_write(special, format, CALL, "<|im_end|>")
    assert can_write(special, format, CALL.removesuffix("</tool_call>"), "</tool_call>")
    assert not can_write(special, format, "<tool_call>", "<|im_end|>")


DAYS = json.dumps({"days": 3})


@needs_shared
@pytest.mark.parametrize(
    ("case", "name", "text", "end_token"),
    [
        (
            "gpt-oss",
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{DAYS}",
            "<|call|>",
        ),
        (
            "gemma4",
            "gemma4",
            "<|channel>thought\nHm.<channel|><|tool_call>call:f{days:3}<tool_call|>",
            "<|tool_response>",
        ),
    ],
    ids=["gpt-oss", "gemma4"],
)
def test_a_real_vocabularys_control_tokens_pass_the_mask(case, name, text, end_token, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(materialize(case, tmp_path / case))
    assert can_write(tokenizer, named(name, name), text, end_token)
