"""Each kind of template gets a conversation in the shape that it takes, or the caller is told."""

import pytest

from endturn.core.errors import RequestError
from endturn.model.chat.adapt.rules import ChatRule
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.tool_format import CallSyntax, ToolFormat
from tests.generation.prepare.chatting import Chatter, calls, result, says, tool
from tests.support.server import ROOT

CALL = "({{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }})"
ASK, ANSWER, AGAIN = says("user", "U1"), says("assistant", "A1"), says("user", "U2")
SYSTEM, LATER = says("system", "S1"), says("system", "S2")


def template(*, check="", content="{{ m.content or '' }}", call=CALL, tools="t.function.name"):
    """A plain template, which each test makes fussy in one way."""
    return Chatter(
        "{% for t in tools or [] %}[{{ " + tools + " }}]{% endfor %}"
        "{% for m in messages %}" + check + "<{{ m.role }}>" + content + "{{ m.tool_call_id }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}{% endfor %}"
    )


def refusing(condition):
    return template(check="{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}")


def skipping(condition):
    return template(check="{% if " + condition + " %}{% continue %}{% endif %}")


def refused(chatter, *messages, **fields):
    with pytest.raises(RequestError) as caught:
        chatter.prompt(*messages, **fields)
    return caught.value.code, caught.value.param


def test_template_that_takes_anything_gets_the_chat_as_sent():
    chatter = template()
    prompt = chatter.prompt(SYSTEM, ASK, AGAIN, calls("x", text="T"), result("x", "R"), LATER)
    assert prompt == '<system>S1<user>U1<user>U2<assistant>T(x f {"a": 1})<tool>Rx<system>S2'
    assert chatter.rules == set()


def test_developer_role_stays_only_where_the_template_names_it():
    chat = says("developer", "D"), ASK
    assert template().prompt(*chat) == "<system>D<user>U1"
    assert refusing("m.role == 'developer' and false").prompt(*chat) == "<developer>D<user>U1"


@pytest.mark.parametrize("fussy", [refusing, skipping])
def test_later_system_message_keeps_its_place_and_the_prefix(fussy):
    chatter, before = fussy("m.role == 'system' and not loop.first"), (SYSTEM, LATER, ASK, ANSWER)
    assert chatter.prompt(*before) == "<system>S1\n\nS2<user>U1<assistant>A1"
    assert chatter.prompt(*before, LATER, AGAIN) == chatter.prompt(*before) + "<user>S2<user>U2"


def test_template_that_hoists_system_messages_is_not_let_to():
    chatter = Chatter(
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    assert chatter.prompt(SYSTEM, ASK, ANSWER, LATER) == "S1<user>U1<assistant>A1<user>S2"


def test_strict_alternation_without_a_system_role():
    chatter = refusing("m.role == 'system' or (m.role == 'user') != (loop.index0 % 2 == 0)")
    prompt = chatter.prompt(SYSTEM, ASK, AGAIN, ANSWER, ANSWER, LATER, AGAIN)
    assert prompt == "<user>S1\n\nU1\n\nU2<assistant>A1\n\nA1<user>S2\n\nU2"
    assert chatter.prompt(ANSWER, ASK) == "<user><assistant>A1<user>U1"


def test_parallel_calls_are_split_each_with_its_own_result():
    chatter = template(call="{% if loop.first %}" + CALL + "{% endif %}")
    prompt = chatter.prompt(ASK, calls("x", "y", text="T"), result("y", "Ry"), result("x", "Rx"))
    assert prompt == (
        '<user>U1<assistant>T(y f {"a": 1})<tool>Ryy<assistant>(x f {"a": 1})<tool>Rxx'
    )


def test_text_beside_a_call_arrives():
    chatter = template(content="{{ m.content if not m.tool_calls }}")
    prompt = chatter.prompt(ASK, calls("x", text="T"), result("x", "R"))
    assert prompt == '<user>U1<assistant>T<assistant>(x f {"a": 1})<tool>Rx'


def test_short_ids_pair_up_and_stay_the_same_from_turn_to_turn():
    chatter = refusing("m.role == 'tool' and m.tool_call_id | length != 9")
    first = ASK, calls("call_0123456789"), result("call_0123456789", "R")
    prompt = chatter.prompt(*first)
    assert prompt == '<user>U1<assistant>(123456789 f {"a": 1})<tool>R123456789'
    # Its last nine characters are taken.
    longer = chatter.prompt(*first, calls("other_123456789"), result("other_123456789", "R"))
    assert (longer.startswith(prompt), longer.count("123456789")) == (True, 2)


@pytest.mark.parametrize(
    "head", ["{{ c.id }}", "functions.{{ c.function.name }}:{{ loop.index0 }}"]
)
def test_id_that_stands_for_the_name_spells_it(head):
    chatter = template(
        content="{{ m.name }}{{ m.content }}", call=head + "{{ c.function.arguments | tojson }}"
    )
    prompt = chatter.prompt(ASK, calls("call_1"), result("call_1", "R"))
    assert prompt == '<user>U1<assistant>functions.f:0{"a": 1}<tool>fRfunctions.f:0'


@pytest.mark.parametrize(
    "call",
    [
        "{{ c.function.name + c.function.arguments }}",
        "{{ c.function.name }}{{ c.function.arguments }}",
        "{{ c.function.name }}{{ c.function.arguments | tojson }}",
    ],
)
@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
def test_arguments_go_in_the_form_that_is_read(call, arguments):
    prompt = template(call=call).prompt(ASK, calls("x", arguments=arguments), result("x", "R"))
    assert prompt == '<user>U1<assistant>f{"a": 1}<tool>Rx'


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("", ""), ("null", ""), ('{"a": ', 'arguments={"a": '), ("[1]", "arguments=[1]")],
)
def test_bad_arguments_never_block(arguments, shown):
    pairs = "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}"
    chatter = template(call="{{ c.function.name }}(" + pairs + ")")
    prompt = chatter.prompt(ASK, calls("x", arguments=arguments), result("x", "R"))
    assert prompt == f"<user>U1<assistant>f({shown})<tool>Rx"


def test_old_function_call_and_its_result_arrive_paired():
    called = says("assistant", None, function_call={"name": "f", "arguments": "{}"})
    prompt = template().prompt(ASK, called, says("function", "R", name="f"))
    made_up = prompt[-9:]
    assert prompt == f"<user>U1<assistant>({made_up} f {{}})<tool>R{made_up}"


@pytest.mark.parametrize(
    ("condition", "rule"),
    [
        ("m.tool_calls and m.content == ''", "null_content"),
        ("m.tool_calls and not m.content", "blank_content"),
        ("m.role == 'assistant' and m.reasoning_content is undefined", "empty_thought"),
        ("m.role == 'user' and not loop.first and loop.previtem.tool_calls", "fill_results"),
        ("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'", "answer_results"),
    ],
)
def test_other_demands_are_met(condition, rule):
    chatter = refusing(condition)
    prompt = chatter.prompt(
        ASK, calls("x"), AGAIN, calls("y"), result("y", "R"), says("user", "U3")
    )
    assert rule in chatter.rules
    assert all(text in prompt for text in ("U1", "(x f", "U2", "(y f", "Ry", "U3"))


def test_each_role_gets_the_form_of_content_that_it_needs():
    content = "{{ m.content[0].text if m.role == 'tool' else m.content + '' }}"
    prompt = template(content=content).prompt(ASK, calls("x"), result("x", "Rr"))
    assert prompt == '<user>U1<assistant>(x f {"a": 1})<tool>Rrx'


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "tool_plan"])
def test_past_reasoning_goes_by_the_name_that_is_read(field):
    chatter = template(content="{{ m." + field + " }}{{ m.content }}")
    assert "<assistant>Hm.(x" in chatter.prompt(ASK, calls("x", reasoning="Hm."), result("x", "R"))


@pytest.mark.parametrize(
    ("expression", "schema", "shown"),
    [
        ("t.function.parameters.properties.items() | list", None, "[]"),
        ("'=' + t.function.parameters.properties.a.description", {"type": "string"}, "="),
        (
            "'=' + t.function.parameters.properties.a.default | default('')",
            {"enum": [1], "default": 1},
            "=1",
        ),
        (
            "'=' + t.function.parameters.properties.a.type | default('')",
            {"type": ["string", "null"]},
            "=",
        ),
    ],
)
def test_schema_that_the_template_would_choke_on(expression, schema, shown):
    chatter = template(tools=f"t.function.name ~ ({expression})")
    offered = tool(a=schema) if schema else tool()
    assert chatter.prompt(ASK, tools=[offered]) == f"[f{shown}]<user>U1"


def test_template_that_needs_additional_properties_gets_them_and_keeps_the_callers():
    chatter = template(
        tools="t.function.name ~ t.function.parameters.properties.values() "
        "| selectattr('type', 'eq', 'object') | map(attribute='additionalProperties.type') | join"
    )
    typed = {"type": "object", "additionalProperties": {"type": "integer"}}
    assert chatter.prompt(ASK, tools=[tool(a={"type": "object"}, b=typed)]) == "[finteger]<user>U1"
    assert "open_objects" in chatter.rules


def test_tools_that_are_shown_beside_each_system_message_are_shown_once():
    chatter = Chatter(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% for t in tools or [] if m.role == 'system' %}[{{ t.function.name }}]{% endfor %}"
        "{% endfor %}"
    )
    assert chatter.prompt(ASK) == "<user>U1"
    assert chatter.prompt(ASK, tools=[tool()]) == "<system>[f]<user>U1"
    assert chatter.prompt(SYSTEM, LATER, ASK, ANSWER, LATER, tools=[tool()]) == (
        "<system>S1\n\nS2[f]<user>U1<assistant>A1<user>S2"
    )


def test_shape_that_no_probe_foresaw_is_adapted_when_it_comes():
    chatter = skipping("m.role == 'system' and loop.index0 > 4")
    assert chatter.prompt(ASK, ANSWER, LATER).endswith("<system>S2")
    assert chatter.prompt(ASK, ANSWER, AGAIN, ANSWER, AGAIN, LATER).endswith("<user>S2")


@pytest.mark.parametrize(
    ("condition", "path"),
    [("m.content.startswith('#')", "messages[3]"), ("loop.index0 == 8", "messages[9]")],
)
def test_message_that_would_still_be_lost_is_named(condition, path):
    chatter = template(
        check="{% if m.role == 'system' and not loop.first or " + condition + " %}"
        "{% continue %}{% endif %}"
    )
    turns = [
        says(role, f"{'#' * (i == 1)}{role}{i}") for i in range(9) for role in ("assistant", "user")
    ]
    chat = SYSTEM, LATER, *turns[1:]
    assert refused(chatter, *chat) == ("unsupported_parameter", path)
    chatter.prompt(*chat, policy="warn")
    assert set(chatter.ignored) == {path}


@pytest.mark.parametrize("length", [2010, 2100, 9000])
@pytest.mark.parametrize("head", [100, 1000, 1900])
def test_text_whose_middle_the_template_cuts_out_is_named(length, head):
    cut = f"m.content[:{head}] + m.content[{head - 2000}:]"
    chatter = template(content="{{ " + cut + " if m.content | length > 2000 else m.content }}")
    text = " ".join(map(str, range(length)))[:length]
    chat = says("system", "Be brief. " * 30), says("user", text), ANSWER, AGAIN
    assert refused(chatter, *chat) == ("unsupported_parameter", "messages[1]")
    assert text[:2000] in chatter.prompt(chat[0], says("user", text[:2000]), policy="error")


@pytest.mark.parametrize(
    ("rewrite", "renderings"), [("trim", 1), ("tojson", 1), ("replace('  ', ' ')", 2)]
)
def test_text_that_the_template_only_rewrites_is_served(rewrite, renderings, monkeypatch):
    chatter, rendered = template(content="{{ m.content | " + rewrite + " }}"), []
    chat = says("user", '\n say "one"  and two\n' * 40), ANSWER, AGAIN
    chatter.prompt(*chat)
    render = chatter.template.render
    monkeypatch.setattr(
        chatter.template, "render", lambda m, **k: rendered.append(m) or render(m, **k)
    )
    assert chatter.prompt(*chat, policy="error").count("two") == 40
    assert len(rendered) == renderings


def test_what_the_template_raises_on_is_named():
    chatter = refusing(
        "m.content == 'U2' or (tools or []) | selectattr('function.name', 'eq', 'g') | list"
    )
    assert refused(chatter, ASK, ANSWER, AGAIN, ANSWER, ASK) == ("template_error", "messages[2]")
    offered = [tool("f"), tool("g"), tool("h")]
    assert refused(chatter, ASK, tools=offered) == ("template_error", "tools[1]")


def test_template_may_prune_old_reasoning():
    chatter = template(content="{{ m.content.split('</think>')[-1] }}")
    assert (
        chatter.prompt(ASK, says("assistant", "Hm.</think>"), AGAIN)
        == "<user>U1<assistant><user>U2"
    )


def test_calls_that_have_no_form_are_refused_or_written_as_text():
    chatter, chat = template(call=""), (ASK, calls("x"), result("x", "R"))
    assert refused(chatter, *chat) == ("unsupported_parameter", "messages[1]")
    assert chatter.prompt(*chat, policy="warn") == (
        '<user>U1<assistant>{"name": "f", "arguments": {"a": 1}}<user>Tool result:\nR'
    )


def test_calls_are_written_as_the_model_writes_them_where_that_is_known():
    spelling = CallSyntax('<call>{"name": "{name}", "arguments": ', "}</call>", separator="\n")
    source = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    chatter = Chatter(source, format=OutputFormat(ToolFormat("own", (spelling,))))
    written = '<call>{"name": "f", "arguments": {"a": 1}}</call>'
    prompt = chatter.prompt(ASK, calls("x", "y", text="T"), policy="error")
    assert prompt == f"<user>U1<assistant>T\n{written}\n{written}"


def test_growing_history_is_rendered_once_a_turn(monkeypatch):
    chatter, chat, rendered = template(), [SYSTEM, ASK], []

    def turn():
        step = len(chat)
        chat.extend([calls(f"c{step}", text=f"T{step}"), result(f"c{step}", f"R{step}\n}}")])
        chatter.prompt(*chat, tools=[tool()])

    for _ in range(4):
        turn()
    render = chatter.template.render
    monkeypatch.setattr(
        chatter.template, "render", lambda m, **k: rendered.append(len(m)) or render(m, **k)
    )
    for _ in range(3):
        turn()
    assert rendered == [12, 14, 16]


def test_docs_have_every_rule():
    page = (ROOT / "docs/reference/conversations.md").read_text().lower()
    assert [r for r in ChatRule if f"| `{r.label}` | {r.value.lower()}. |" not in page] == []
