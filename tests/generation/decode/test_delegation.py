"""Replies that vLLM's own parsers read, in the formats of real templates."""

import functools
import json
from dataclasses import replace

import pytest

from endturn.generation.decode.parsing import ReplyParser
from endturn.grammar.constraint import Constraint, UnenforceableError
from endturn.grammar.tool_calls import reply_constraint
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from endturn.launch.parsers import with_named_parsers
from endturn.model.formats.output import Framing
from endturn.model.formats.schemas import retyped
from tests.support.delegation import NUMBER, PARSERS, TEXT, TOOLS, outputs, prompt, read, write_case
from tests.support.models import copy_smol
from tests.support.parsing import calls_in
from tests.support.server import require_vllm
from tests.support.shared import needs_shared


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    require_vllm()

    @functools.cache
    def open_case(case):
        """As if no format had been derived, which is when vLLM's parsers are used."""
        tools, reasoning = PARSERS[case]
        checkpoint = open_checkpoint(
            ModelOptions(write_case(case, tmp_path_factory.mktemp("case")))
        )
        format = replace(checkpoint.format, tools=None, framing=Framing())
        if reasoning and format.reasoning.name != "think":
            format = replace(format, reasoning=None)
        options = ModelOptions(tool_call_parser=tools, reasoning_parser=reasoning)
        return with_named_parsers(replace(checkpoint, format=format), options)

    return open_case


@needs_shared
@pytest.mark.parametrize("case", PARSERS)
def test_reasoning_answers_and_typed_calls_come_out_right(opened, case):
    for output in outputs(case).values():
        variables = output.get("request", {}).get("chat_template_kwargs")
        for tools in [TOOLS] if "calls" in output else [TOOLS, []]:
            reasoning, content, calls = read(opened(case), output["text"], tools, variables)
            assert (content, calls) == (output.get("content", ""), output.get("calls", []))
            assert reasoning == output.get("reasoning", reasoning)


@needs_shared
@pytest.mark.parametrize("case", PARSERS)
def test_calls_that_are_cut_off_come_back_as_content(opened, case):
    output = outputs(case)["calls"]
    variables = output.get("request", {}).get("chat_template_kwargs")
    text = output["text"].partition("8001")[0]
    _, content, calls = read(opened(case), text, TOOLS, variables, cut_off=True)
    assert not calls
    assert all(part in content for part in ("save_note", "line two", "Zürich"))


@needs_shared
@pytest.mark.parametrize("case", PARSERS)
def test_a_call_to_a_tool_that_was_not_offered_is_a_call(opened, case):
    output = outputs(case)["calls"]
    variables = output.get("request", {}).get("chat_template_kwargs")
    text = output["text"].replace("find_city", "find_town")
    _, content, calls = read(opened(case), text, TOOLS, variables)
    assert (content, [call["name"] for call in calls]) == ("", ["save_note", "find_town"])


@needs_shared
def test_a_rejected_call_keeps_its_place_in_the_answer(opened):
    answer = "A<minimax:tool_call>other</minimax:tool_call> and B"
    assert read(opened("minimax-m2"), f"Hm.</think>{answer}", TOOLS) == ("Hm.", answer, [])


@needs_shared
def test_a_remark_before_a_call_is_sent_once(opened):
    text = outputs("minimax-m2")["calls"]["text"].replace("</think>", "</think>Let me look.")
    _, content, calls = read(opened("minimax-m2"), text, TOOLS)
    assert (content, len(calls)) == ("Let me look.", 2)


@needs_shared
@pytest.mark.parametrize("failing", ["start", "step", "whole"])
def test_a_parser_that_raises_costs_no_text(opened, failing):
    checkpoint = opened("lfm2.5")
    real = checkpoint.format.delegate.parser

    class Faulty:
        def start(self, *arguments):
            self._parse = real.start(*arguments) if failing != "start" else 1 / 0
            return self

        def step(self, text, *, last):
            return 1 / 0 if failing == "step" and text == "l" else self._parse.step(text, last=last)

        def whole(self, text):
            return 1 / 0 if failing == "whole" else self._parse.whole(text)

    delegate = replace(checkpoint.format.delegate, parser=Faulty())
    faulty = replace(checkpoint, format=replace(checkpoint.format, delegate=delegate))
    assert read(faulty, "<think>Hm.</think>Hello.", TOOLS) == ("Hm.", "Hello.", [])


def test_markers_that_the_template_does_not_show_stay_out_of_the_answer(tmp_path):
    require_vllm()
    options = ModelOptions(str(copy_smol(tmp_path, weights=False)), reasoning_parser="granite")
    text = "Here is my thought process: Hm.\nHere is my response:Yes."
    assert read(open_checkpoint(options), text, []) == ("Hm.", "Yes.", [])


@needs_shared
def test_a_marker_counts_though_it_is_spelt_out(opened):
    checkpoint = opened("minimax-m2")
    parser = ReplyParser(checkpoint.format, prompt(checkpoint, TOOLS), TOOLS)
    parts = [*map(parser.feed, minimax_calls(1)), parser.finish(cut_off=False)]
    assert ("".join(part.content for part in parts), len(calls_in(parts))) == ("", 1)


def test_padding_is_taken_off_a_listed_value():
    schema = {"properties": {"a": {"enum": ["x"]}, "b": {"enum": ["x", " x"]}, "c": TEXT}}
    found = retyped(json.dumps(dict.fromkeys("abc", " x")), schema)
    assert json.loads(found) == {"a": "x", "b": " x", "c": " x"}


def test_arguments_take_the_types_of_the_schema():
    schema = {"properties": {"zip": TEXT, "n": NUMBER, "meta": {"type": "object"}, "any": {}}}
    given = {"zip": 8001, "n": "3", "meta": "{'a': [True]}", "any": "4", "more": 5}
    wanted = {"zip": "8001", "n": 3, "meta": {"a": [True]}, "any": "4", "more": 5}
    assert json.loads(retyped(json.dumps(given), schema)) == wanted


def constraint(checkpoint, tools, tool_choice="auto", *, parallel=True, answer=None):
    tail = prompt(checkpoint, tools)
    return reply_constraint(
        checkpoint.format,
        tail,
        tools=tools,
        tool_choice=tool_choice,
        parallel=parallel,
        answer=answer,
    )


def allows(constraint, text):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string

    from endturn.grammar.convert import to_ebnf

    grammar = to_ebnf(constraint.kind, constraint.value, xgrammar.TokenizerInfo(["a"]))
    return _is_grammar_accept_string(grammar, text)


def minimax_calls(count):
    values = '<parameter name="city">Bern</parameter>\n<parameter name="zip">3000</parameter>\n'
    call = f'<invoke name="find_city">\n{values}</invoke>\n'
    return f"Hm.</think>\n<minimax:tool_call>\n{call * count}</minimax:tool_call>"


JSON = Constraint("json", {"type": "object"}, "response_format")
REPLIES = [minimax_calls(1), minimax_calls(2), "Hm.</think>No.", "Hm.</think>{}"]


@needs_shared
@pytest.mark.parametrize(
    ("asked", "allowed"),
    [
        ({"tool_choice": "required"}, [True, True, False, False]),
        ({"tool_choice": "required", "parallel": False}, [True, False, False, False]),
        ({"parallel": False}, [True, False, True, True]),
        ({"answer": JSON}, [True, True, False, True]),
    ],
)
def test_vllms_structural_tag_enforces_calls_after_reasoning(opened, asked, allowed):
    found = constraint(opened("minimax-m2"), TOOLS, **asked)
    assert [allows(found, reply) for reply in REPLIES] == allowed


@needs_shared
def test_an_answer_is_constrained_after_reasoning_in_the_parsers_markers(opened):
    found = constraint(opened("seed-oss"), [], answer=JSON)
    assert [allows(found, f"<seed:think>Hm.</seed:think>{x}") for x in ("{}", "No.")] == [
        True,
        False,
    ]


@needs_shared
@pytest.mark.parametrize(
    ("case", "tools", "asked", "reason"),
    [
        ("lfm2.5", TOOLS, {"tool_choice": "required"}, "tools: .*vllm:lfm2.*no grammar"),
        ("inkling", [], {"answer": JSON}, "response_format: .*where an answer begins"),
    ],
)
def test_what_a_parser_gives_no_grammar_for_is_refused(opened, case, tools, asked, reason):
    with pytest.raises(UnenforceableError, match=reason):
        constraint(opened(case), tools, **asked)
