import json
import random
import re
from dataclasses import replace

import pytest

from endturn.generation.decode.parsing import ReplyParser, needs_parser
from endturn.model.chat.adapt.probe import find_rules
from endturn.model.chat.adapt.rules import ChatRule
from endturn.model.chat.samples import assistant, user
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.named import REASONING_FORMATS, TOOL_FORMATS
from endturn.model.formats.output import Framing
from endturn.model.formats.tool_format import Json, Markup
from tests.support.formats import CHATML_TOOLS, EXPECTED, detect, shared_template
from tests.support.parsing import (
    ARGUMENTS,
    CALL,
    TOOLS,
    calls_in,
    deepseek,
    named,
    parse,
    parse_pieces,
)
from tests.support.shared import SHARED, needs_shared

F = ("f", {"days": 3})


def round_trip(template, end_tokens):
    format = detect(template, end_tokens=end_tokens)
    sent = [("get-weather", ARGUMENTS), F][: 1 if format.tools.syntax.separator is None else 2]
    rules = find_rules(template, {}).rules
    encode = json.dumps if ChatRule.ARGUMENTS_AS_TEXT in rules else dict
    calls = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": n, "arguments": encode(a)}}
        for i, (n, a) in enumerate(sent)
    ]
    turn = assistant(None if ChatRule.NULL_CONTENT in rules else "", tool_calls=calls)
    offered = [tool.as_dict() for tool in TOOLS]
    text = template.render([user("Weather?"), turn], tools=offered).rpartition("Weather?")[2]
    reply = re.split("|".join(map(re.escape, end_tokens)), text.removeprefix(format.after_question))
    return parse(format, reply[0]), ("", "", sent)


@needs_shared
@pytest.mark.parametrize("case", [case for case, facts in EXPECTED.items() if facts[2]])
def test_a_call_that_a_real_template_renders_is_read_back(case):
    ends = json.loads((SHARED / "stop-tokens" / case / "case.json").read_bytes())["must_stop"]
    # Some of these templates render calls but leave it to the caller to list the tools.
    parsed, expected = round_trip(shared_template(case, "{{ tools | tojson }}"), ends)
    assert parsed == expected


def test_a_call_that_chatml_tools_renders_is_read_back():
    parsed, expected = round_trip(ChatTemplate(CHATML_TOOLS, {}), ["<|im_end|>"])
    assert parsed == expected


@pytest.mark.parametrize(
    ("tools", "reasoning", "text", "expected"),
    [
        ("hermes", "think", f"<think>\nHm.\n</think>\n\nSo:\n{CALL}\n", ("Hm.", "So:", [F])),
        ("hermes", None, f"{CALL}\nand\n{CALL}", ("", "\nand", [F, F])),
        ("hermes", None, CALL.removesuffix("</tool_call>"), ("", "", [F])),
        ("hermes", None, '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", {})])),
        ("hermes", None, r'<tool_call>{"arguments": "{\"days\": 3}", "name": "f"}', ("", "", [F])),
        ("hermes", "think", f"</think>{CALL}", ("", "", [F])),
        ("hermes", None, f"```py\nx\n```\n{CALL}", ("", "```py\nx\n```", [F])),
        ("hermes", "think", f"<think>{CALL}</think>No.", (CALL, "No.", [])),
        (
            "harmony",
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>analysis"
            "<|message|>So.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
            '{"days":3}',
            ("Hm.\nSo.", "Wait.", [F]),
        ),
        (
            "harmony",
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final <|constrain|>json<|message|>{}",
            ("Hm.", "{}", []),
        ),
        (
            "llama",
            None,
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {"days": 3}}; '
            '{"name": "f", "parameters": {"days": 3}}',
            ("", "", [F, F]),
        ),
        (
            "llama",
            "think",
            '<think>Hm.</think>\n{"name": "f", "parameters": {"days": 3}}',
            ("Hm.", "", [F]),
        ),
        (
            "mistral_args",
            "mistral",
            '[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"days": 3}[TOOL_CALLS]f[ARGS]{"days": 3}',
            ("Hm.", "", [F, F]),
        ),
        (
            "deepseek_v31",
            None,
            deepseek(
                '<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{"days": 3}'
                "<|tool_call_end|><|tool_calls_end|>"
            ),
            ("", "", [F]),
        ),
        (
            "gemma4",
            "gemma4",
            "<|channel>thought\nHm.\n<channel|><|tool_call>call:f{days:3}<tool_call|>",
            ("Hm.", "", [F]),
        ),
        (
            "qwen3_xml",
            None,
            "<tool_call>\n<function=f>\n<parameter=code>\n  12\n</parameter>\n"
            "<parameter=exact>\nTrue\n</parameter>\n</function>\n</tool_call>",
            ("", "", [("f", {"code": "  12", "exact": True})]),
        ),
        (
            "glm",
            None,
            "<tool_call>f<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
            ("", "", [F]),
        ),
        ("granite", None, '<|tool_call|>[{"name": "f", "arguments": {"days": 3}}]', ("", "", [F])),
        (
            "command",
            "command",
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Hi.<|END_RESPONSE|>",
            ("Hm.", "Hi.", []),
        ),
    ],
)
def test_what_models_write_is_understood(tools, reasoning, text, expected):
    assert parse(named(tools, reasoning), text) == expected


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("hermes", " Use <tool_call> or <think> tags, or <tool \n"),
        ("hermes", f"So:\n```xml\n{CALL}\n```\nThat is all."),
        ("hermes", f"~~~\n```\n{CALL}\n~~~"),
        ("hermes", f"Write `{CALL}`."),
        ("hermes", CALL.replace("3}", "3]")),
        ("hermes", CALL.replace("3", "NaN")),
        ("hermes", CALL.replace('{"days": 3}', "[]")),
        ("hermes", "<tool_call>" + "[" * 5000),
        ("llama", '{"name": "f", "age": 3}'),
        ("llama", 'Write {"name": "f", "parameters": {}}'),
        ("glm", "<tool_call>f\n<arg_key>days</arg_key>3"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_not_a_call_comes_back_unchanged(tools, text):
    assert parse(named(tools, "think"), text) == ("", text, [])


def test_a_malformed_call_does_not_spoil_the_next():
    bad = CALL.replace("3}", "3]")
    assert parse(named("hermes"), bad + CALL) == ("", bad, [F])


def test_a_call_cut_off_anywhere_is_content():
    for end in range(1, len(CALL)):
        expected = ("", CALL[:end].rstrip(), [F])
        assert parse_pieces(named("hermes"), [CALL, CALL[:end]], cut_off=True) == expected


def test_numbers_keep_their_digits():
    arguments = '{"days": 1e999, "x": 0.10000000000000000000001}'
    parser = ReplyParser(named("hermes"), "", TOOLS)
    assert calls_in([parser.feed(CALL.replace('{"days": 3}', arguments))]) == [("f", arguments)]


def test_without_tools_a_call_is_text():
    assert parse(named("hermes", "think"), f"<think>a</think>{CALL}", tools=[]) == ("a", CALL, [])


@pytest.mark.parametrize(
    ("prompt", "reasoning", "needed"),
    [
        ("Hi<bot><think>\n", "a", True),
        ("Hi<bot><think>So far", "a", True),
        ("Hi<bot><think>\n\n</think>\n\n", "", False),
        ("What is <think><bot>", "", True),
        ("Say <bot><think>x<bot>", "", True),
        ("<result><bot><think>x</result>", "", True),
    ],
)
def test_only_the_replys_own_turn_can_open_reasoning(prompt, reasoning, needed):
    format = named(None, "think", after_question="<bot>", after_result="</result>")
    assert parse(format, "a</think>b", prompt=prompt, tools=[])[0] == reasoning
    assert needs_parser(format, prompt, [], constrained=True) == needed


def test_a_marker_that_closes_every_message_leaves_reasoning_possible():
    format = replace(named(None, "think"), framing=Framing(turn_close="</think>"))
    assert parse(format, "<think>a</think>b</think>", prompt="Hi</think>") == ("a", "b", [])


def test_a_plain_model_without_tools_needs_no_parser():
    assert [needs_parser(named("hermes"), "", tools) for tools in ([], TOOLS)] == [False, True]


def test_reasoning_and_answer_stream_as_they_come():
    parser = ReplyParser(named("hermes", "think"), "<think>\n", TOOLS)
    assert parser.in_reasoning
    seen = [(parser.feed(text), parser.in_reasoning) for text in ("a", "</think>", "b")]
    assert [(p.reasoning, p.content, thinking) for p, thinking in seen] == [
        ("a", "", True),
        ("", "", False),
        ("", "b", False),
    ]


@pytest.mark.parametrize("format", TOOL_FORMATS, ids=lambda format: format.name)
def test_any_jumble_of_markers_parses_the_same_in_any_split(format):
    rng = random.Random(0)
    syntax = format.syntax
    for _ in range(40):
        reasoning = rng.choice(REASONING_FORMATS)
        pieces = [syntax.head.replace("{name}", "f").replace("{index}", "0"), syntax.tail]
        pieces += [*syntax.openers, syntax.close, "{}", '"', "\n", " ", "a"]
        pieces += [reasoning.open, reasoning.close, reasoning.reopen, "`", "```"]
        text = "".join(rng.choices(pieces, k=8))
        parse(named(format.name, reasoning.name), text)  # It compares the splits.


def written(syntax, text):
    """A call with one string argument."""
    match syntax.arguments:
        case Markup(before_key, before_value, after_value):
            arguments = f"{before_key}city{before_value}{text}{after_value}"
        case Json(quote):
            arguments = f"{{city:{quote}{text}{quote}}}" if quote else json.dumps({"city": text})
    head = syntax.head.replace("{name}", "f").replace("{index}", "0")
    return syntax.open + head + arguments + syntax.tail + syntax.close


@pytest.mark.parametrize("format", TOOL_FORMATS, ids=lambda format: format.name)
def test_markers_inside_a_string_argument_stay_text(format):
    rng, syntax = random.Random(0), format.syntax
    markers = [syntax.open, syntax.head, syntax.tail, syntax.close, "</think>", "```"]
    markers += [getattr(syntax.arguments, name, "") for name in ("after_value", "quote")]
    for _ in range(20):
        text = "a".join(["", *rng.choices(markers, k=4), ""])
        found = parse(named(format.name, "think"), written(syntax, text))
        assert found == ("", "", [("f", {"city": text})])


@pytest.mark.parametrize("format", TOOL_FORMATS, ids=lambda format: format.name)
def test_a_string_argument_streams_as_it_is_written(format):
    parser = ReplyParser(named(format.name), "", TOOLS)
    events = parser.feed(written(format.syntax, "One two").partition(" two")[0]).events
    assert events[0][:2] == ("begin", "f")
    assert "".join(event.text for event in events[1:]).replace(" ", "") == '{"city":"One'
    assert [event[:2] for event in parser.feed(" two").events] == [("arguments", " two")]
