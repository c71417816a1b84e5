import json
import re

import pytest
from xgrammar.testing import _is_grammar_accept_string as accepts

from endturn.core.errors import SetupError
from endturn.model.chat import samples
from endturn.model.chat.adapt.probe import find_rules
from endturn.model.chat.adapt.rules import ChatRule
from endturn.model.chat.samples import assistant, user
from endturn.model.chat.template import ChatTemplate
from tests.support.formats import (
    CHATML_TOOLS,
    EXPECTED,
    UNKNOWN_CALLS,
    detect,
    response_template,
    shared_template,
    writing_calls_as,
)
from tests.support.parsing import TOOLS, parse
from tests.support.shared import SHARED, STOP_CASES, needs_shared
from tests.support.tool_grammar import grammar

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@needs_shared
@pytest.mark.parametrize("case", STOP_CASES)
def test_a_real_template_shows_its_format(case):
    ends = json.loads((SHARED / "stop-tokens" / case / "case.json").read_bytes())["must_stop"]
    template = shared_template(case)
    found = detect(template, end_tokens=ends)
    shows_calls = bool(template) and ChatRule.CALLS_AS_TEXT not in find_rules(template, {}).rules
    names = (found.tools and found.tools.name, found.reasoning and found.reasoning.name)
    assert (*names, shows_calls) == EXPECTED.get(case, (None, None, False))
    assert bool(found.tools_refusal) == (found.tools is None)


@pytest.mark.parametrize(
    ("call", "name", "as_text"),
    [
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "mistral_args", False),
        ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments }}", "mistral_args", True),
        (
            "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}</function></tool_call>",
            "qwen3_xml",
            False,
        ),
    ],
)
def test_the_rendered_call_decides(call, name, as_text):
    template = ChatTemplate(writing_calls_as(call), {})
    rules = find_rules(template, {}).rules
    assert (detect(template).tools.name, ChatRule.ARGUMENTS_AS_TEXT in rules) == (name, as_text)
    assert ChatRule.CALLS_AS_TEXT not in rules


def test_a_format_that_no_model_has_yet_is_derived():
    call = (
        "<<do {{ f.name }}>>{% for k, v in f.arguments.items() %}<set key={{ k }}>"
        "{{ v if v is string else v | tojson }}</set>{% endfor %}<<done>>"
    )
    found = detect(writing_calls_as(call)).tools
    assert (found.name, found.source) == ("derived", "template")
    assert found.syntax.sketch() == "<<do {name}>><set key={key}>...</set><<done>>"


def test_calls_that_do_not_read_back_are_not_trusted():
    lossy = '<call>{{ f.name }}{{ f.arguments | tojson | replace("true", "1") }}</call>'
    assert detect(writing_calls_as(lossy)).tools is None
    assert detect(writing_calls_as(lossy.replace('"1"', '"true"'))).tools.name == "derived"


@pytest.mark.parametrize("condition", ["true", "tools"])
def test_a_message_that_ends_every_chat_is_no_part_of_a_call(condition):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}Do {{ c.function.name }}"
        "{{ c.function.arguments | tojson }}{% else %}<|end|>{% endfor %}{% endfor %}"
        "{{ '<|system|>Act now.<|end|>' if " + condition + " }}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    assert detect(template, end_tokens=["<|end|>"]).tools.syntax.sketch() == "Do {name}{...}"


@pytest.mark.parametrize(
    ("instruction", "sketch"),
    [
        (
            '<do>{"name": NAME, "arguments": ARGS}</do>',
            '<do>{"name": "{name}", "arguments": {...}}</do>',
        ),
        ("<do>{'arguments': ARGS, 'name': NAME}", '<do>{"name": "{name}", "arguments": {...}}'),
        ('Say {"name": NAME, "parameters": ARGS}', '{"name": "{name}", "parameters": {...}}'),
        ('Say [{"name": NAME, "arguments": ARGS}]', '[{"name": "{name}", "arguments": {...}}]'),
        ("Say [first(a=1), second(b=2)]", "[{name}({key}=...)]"),
        (
            "<tool_call>NAME<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
            "<tool_call>{name}\n<arg_key>{key}</arg_key>\n<arg_value>...</arg_value>\n</tool_call>",
        ),
    ],
)
def test_an_example_in_the_prompt_stands_in_for_calls_that_are_not_rendered(instruction, sketch):
    found = detect(instruction + writing_calls_as("")).tools
    assert (found.source, found.syntax.sketch()) == ("prompt", sketch)


FENCED = 'Say\n```\n[\n  {"name": NAME, "arguments": ARGS}\n]\n```\n' + writing_calls_as("")
CALLED = '{"name": "f", "arguments": {"days": 3}}'


@pytest.mark.parametrize("fence", ["```\n{}\n```", "```json\n{}\n```", "{}"])
@pytest.mark.parametrize(("body", "count"), [(f"[\n {CALLED},\n {CALLED}\n]", 2), (CALLED, 1)])
def test_calls_that_the_prompt_asks_for_in_a_fence_are_read_with_or_without_it(fence, body, count):
    assert parse(detect(FENCED), fence.format(body)) == ("", "", [("f", {"days": 3})] * count)


@pytest.mark.parametrize(
    "answer", ['```\n[{"name": "Ada"}]\n```', "```\nls\n```", f"Like this:\n```\n[{CALLED}]\n```"]
)
def test_a_fence_alone_makes_no_call(answer):
    assert parse(detect(FENCED), answer) == ("", answer, [])


def test_a_fenced_call_cannot_pass_a_grammar_as_free_text():
    ebnf = grammar(detect(FENCED), parallel=False)
    assert accepts(ebnf, f"```\n[{CALLED}]\n```") and accepts(ebnf, "Run `ls`.")
    assert not accepts(ebnf, f"```\n[{CALLED.replace('3', 'true')}]\n```")


@pytest.mark.parametrize("days", ["<v>7<v>", "7"])
def test_values_that_all_stand_in_one_marker_take_their_types_from_the_schema(days):
    call = (
        "<do>{{ f.name }}{ {%- for k, v in f.arguments.items() %}{{ k }}:<v>{{ v }}<v>"
        "{{ ',' if not loop.last }}{% endfor %}}</do>"
    )
    text = "<do>f{code:<v>7<v>,days:" + days + ",exact:<v>True<v>,where:<v>{'a': [1]}<v>}</do>"
    arguments = {"code": "7", "days": 7, "exact": True, "where": {"a": [1]}}
    assert parse(detect(writing_calls_as(call)), text, tools=TOOLS) == ("", "", [("f", arguments)])


def test_tools_that_are_shown_only_beside_a_system_message_count_as_shown():
    shown = "{{ tools | tojson if messages[0].role == 'system' }}"
    source = writing_calls_as("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
    assert detect(source.replace("{{ tools | tojson }}", shown)).tools.name == "mistral_args"


@pytest.mark.parametrize(
    ("template", "advice"),
    [
        (None, "no chat template.*chatml-tools"),
        (PLAIN, "would drop the tools.*chatml-tools"),
        (UNKNOWN_CALLS, "not understood.*--tool-call-parser"),
    ],
)
def test_a_refusal_says_what_to_do(template, advice):
    found = detect(template)
    assert found.tools is None
    assert re.search(advice, found.tools_refusal)


def test_a_formats_own_name_overrides_detection():
    found = detect(CHATML_TOOLS + "{# [THINK] #}", tool_parser="llama", reasoning_parser="think")
    assert (found.tools.name, found.reasoning.name) == ("llama", "think")


def test_an_alias_decides_where_the_template_shows_nothing():
    template = UNKNOWN_CALLS
    found = detect(template, tool_parser="llama3_json", reasoning_parser="deepseek_r1")
    assert (found.tools.name, found.reasoning.name) == ("llama", "think")


def test_an_alias_gives_way_to_another_format_that_the_template_shows():
    template = CHATML_TOOLS + "{# [THINK] #}"
    found = detect(template, tool_parser="qwen3_coder", reasoning_parser="deepseek_r1")
    assert (found.tools.name, found.reasoning.name) == ("hermes", "mistral")


def test_no_parser_name_makes_up_for_a_template_that_drops_tools():
    assert detect(PLAIN, tool_parser="hermes").tools is None


def test_the_response_template_stands_in_for_calls_that_do_not_read_back():
    declared = response_template("<do>", "</do>")
    assert detect(CHATML_TOOLS, declared).tools.name == "hermes"
    assert detect(CHATML_TOOLS, declared, tool_parser="hf").tools.name == "response_template"
    found = detect(UNKNOWN_CALLS, declared)
    assert (found.tools.name, found.reasoning.open) == ("response_template", "<hm>")
    parse = found.tools.parser.start("", [], {})
    text = 'So.<do>{"name": "f", "arguments": {"a": 1}}</do>'
    assert parse.step(text, last=False) == ("", "So.", True)
    assert parse.whole(text)[1] == [("f", '{"a": 1}')]


def test_a_response_template_of_a_known_format_can_be_enforced():
    found = detect(writing_calls_as(""), response_template("<tool_call>", "</tool_call>"))
    assert found.tools.name == "hermes"


def test_a_broken_response_template_is_named():
    with pytest.raises(SetupError, match="response_template is not valid"):
        detect(CHATML_TOOLS, {"fields": 1})


def test_chatml_tools_is_plain_chatml_without_tools():
    chat = [{"role": "system", "content": "Be brief."}, user("Hi")]
    assert ChatTemplate(CHATML_TOOLS, {}).render(chat, add_generation_prompt=True) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_chatml_tools_shows_the_system_message_once_beside_the_tools():
    chat = [{"role": "system", "content": "Be brief."}, user("Hi")]
    text = ChatTemplate(CHATML_TOOLS, {}).render(chat, tools=samples.TOOLS)
    assert [text.count(part) for part in ("system", "Be brief.", *samples.TOOL_NAMES)] == [1] * 4


def test_chatml_tools_shows_past_calls_even_without_tools():
    call = {"function": {"name": "f", "arguments": {"a": "é"}}}
    results = [{"role": "tool", "content": text} for text in "12"]
    assert ChatTemplate(CHATML_TOOLS, {}).render(
        [assistant(None, tool_calls=[call]), *results]
    ) == (
        '<|im_start|>assistant\n<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\n<tool_response>\n1\n</tool_response>\n"
        "<tool_response>\n2\n</tool_response><|im_end|>\n"
    )
