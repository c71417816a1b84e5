"""Calls that depart from their format are read as the model meant them, or reported."""

import json
import random

import pytest

from endturn.core.conversation import Tool
from endturn.generation.decode.parsing import ReplyParser
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.schemas import alternatives, options_of, types_of
from endturn.model.formats.tool_format import CallSyntax, Markup, Python, ToolFormat
from tests.support.parsing import named, parse, written_calls

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def tool(name, required=(), **properties):
    return Tool(name, "", {"type": "object", "properties": properties, "required": [*required]})


def derived(*syntax, **fields):
    return OutputFormat(tools=ToolFormat("derived", (CallSyntax(*syntax, **fields),)))


TOOLS = [
    tool("read", path=TEXT, limit=INTEGER),
    tool("write", ["path", "text"], path=TEXT, text=TEXT),
    tool("now"),
]
HERMES, XML, GLM, GEMMA, MISTRAL, HARMONY, GRANITE = map(
    named, ("hermes", "qwen3_xml", "glm", "gemma4", "mistral_args", "harmony", "granite")
)
PYTHON = derived("{name}(", ")", Python(), open="[", separator=", ", close="]")
LABELS = (("string", "true"), ("integer", "false"), ("number", "false"), ("null", "false"))
LABELLED = derived(
    '<invoke name="{name}">\n',
    "</invoke>\n",
    Markup('<arg name="', '" string="{type}">', "</arg>\n", types=LABELS),
    open="<calls>\n",
    close="</calls>",
)
READ, NOW = ("read", {"path": "a.txt", "limit": 5}), ("now", {})
PATH = ("read", {"path": "a.txt"})
OBJECT = '{"name": "read", "arguments": {"path": "a.txt", "limit": 5}}'
Q = '<|"|>'


def text(format, *calls):
    return written_calls(format.tools.syntax, calls or [READ])


def edited(format, old, new, *calls):
    assert old in text(format, *calls)
    return format, text(format, *calls).replace(old, new, 1), list(calls or [READ])


def events(format, reply, tools=TOOLS):
    parser = ReplyParser(format, "", tools)
    parts = [*map(parser.feed, reply), parser.finish(cut_off=False)]
    return [event for part in parts for event in part.events]


DEPARTURES = {
    "no opener": edited(XML, "<tool_call>\n", ""),
    "no opener before JSON": edited(HERMES, "<tool_call>\n", ""),
    "no opener before a name": edited(GLM, "<tool_call>", ""),
    "no opener before a word": edited(GEMMA, "<|tool_call>", ""),
    "no opener, and no closer to ask for": edited(GRANITE, "<|tool_call|>", ""),
    "another opener": (HERMES, f"<function_call>{OBJECT}</function_call>", [READ]),
    "an opener where none is due": (
        PYTHON,
        f"<|python_start|>{text(PYTHON)}<|python_end|>",
        [READ],
    ),
    "JSON in place of markup": (XML, f"<tool_call>\n{OBJECT}\n</tool_call>", [READ]),
    "a list in one marker": (HERMES, f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", [READ] * 2),
    "lines in one marker": (HERMES, f"<tool_call>{OBJECT}\n{OBJECT}</tool_call>", [READ] * 2),
    "opener twice": edited(HERMES, "<tool_call>", "<tool_call>" * 2),
    "closer twice": edited(HERMES, "</tool_call>", "</tool_call>" * 2),
    "header twice": edited(XML, "<function=read>", "<function=read>\n<tool_call><function=read>"),
    "header twice, with no tail": edited(MISTRAL, "[ARGS]", "[ARGS][TOOL_CALLS]read[ARGS]"),
    "no close before an argument": edited(XML, "a.txt\n</parameter>", "a.txt"),
    "no close before the tail": edited(XML, "5\n</parameter>", "5"),
    "no close before a call": edited(XML, "\n</parameter>", "", PATH, READ),
    "no close and no tail": edited(
        XML, "\n</parameter>\n</function>\n</tool_call>", "", PATH, READ
    ),
    "closed by the argument's name": edited(XML, "</parameter>", "</path>"),
    "close twice": edited(XML, "</parameter>", "</parameter>\n</parameter>"),
    "no inner tail": edited(XML, "</function>", ""),
    "no tag before a value": edited(GLM, "<arg_value>", ""),
    "no tag before a key": edited(GLM, "<arg_key>limit", "limit"),
    "no label": (LABELLED, '<invoke name="read"><arg name="path">a.txt</arg></invoke>', [PATH]),
    "no opening quote marker": edited(GEMMA, f":{Q}", ":"),
    "no closing quote marker": edited(GEMMA, f"{Q},", ","),
    "no last quote marker": edited(GEMMA, f"{Q}}}", "}", PATH, READ),
    "no quote before a key": edited(HERMES, 'a.txt"', "a.txt"),
    "doubled braces": (HERMES, f"<tool_call>{{{OBJECT}}}</tool_call>", [READ]),
    "no word before the name": edited(GEMMA, ">call:", ">:"),
    "no index after the name": edited(named("kimi_k2"), ":0", ""),
    "no last quote": edited(HERMES, 'a.txt"', "a.txt", PATH, READ),
    "no last quote in a list": edited(GRANITE, 'a.txt"', "a.txt", PATH, READ),
    "no last quote after a brace": edited(HERMES, '{x}"', "{x}", ("read", {"path": "{x}"})),
    "no last quote in Python": edited(PYTHON, "a.txt'", "a.txt", PATH),
    "inner quotes": edited(
        HERMES, '\\"a\\", \\"b\\"', '"a", "b"', ("read", {"path": 'f("a", "b")'})
    ),
    "no last brace": edited(HERMES, "}}", "}"),
    "no last brace in a list": edited(GRANITE, "}}", "}", READ, READ),
    "no brace at all": edited(GEMMA, "5}", "5"),
    "a brace too many": edited(HERMES, "}}", "}}}"),
    "no arguments: one tag": (LABELLED, '<calls><invoke name="now"/></calls>', [NOW]),
    "no arguments: no braces": edited(GEMMA, "{}", "", NOW),
    "no arguments: no braces or tail": edited(MISTRAL, "{}", "", NOW, READ),
    "no arguments: null": edited(HERMES, "{}", "null", NOW),
    "prefixed name": edited(HERMES, "read", "functions.read"),
    "doubled name": edited(XML, "read", "readread"),
    "name twice": edited(HERMES, '"name": "read"', '"name": "read", "name": "read"'),
    "argument twice": edited(XML, "</function>", "<parameter=limit>\n5\n</parameter></function>"),
    "keyword twice": edited(PYTHON, "5", "5, limit=5"),
    "a tool that was not offered": (GLM, text(GLM, ("fetch", {"a": 1})), [("fetch", {"a": 1})]),
    "an argument that the tool lacks": edited(XML, "", "", ("read", {"path": "a", "b": 1})),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_a_call_is_read_as_the_model_meant_it(name):
    format, reply, calls = DEPARTURES[name]
    assert parse(format, reply, tools=TOOLS) == ("", "", calls)


@pytest.mark.parametrize("format", [XML, HERMES, GEMMA])
def test_a_call_without_its_opener_may_follow_an_answer(format):
    reply = "So.\n" + text(format).partition(">")[2].lstrip()
    assert parse(format, reply, tools=TOOLS) == ("", "So.", [READ])


@pytest.mark.parametrize(
    "file",
    [
        "<bean>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</bean>",
        "<parameter=a>\n1\n</parameter>\n<parameter=path>\n2\n</parameter>",
        "1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</bean>",
        f"Call it so:\n{text(XML)}\nThat is all.",
        text(XML, READ, READ),
        "Start with <parameter=a>, and go on.",
        "End with </function>\n</tool_call> and stop.",
        "End with </parameter>",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_markup_in_a_file_stays_in_the_file(file, order):
    call = ("write", dict([("path", "b.xml"), ("text", file)][::order]))
    assert parse(XML, text(XML, call, READ), tools=TOOLS) == ("", "", [call, READ])


@pytest.mark.parametrize("format", [HERMES, GRANITE, MISTRAL, HARMONY, PYTHON])
def test_a_string_with_its_quotes_intact_is_never_repaired(format):
    rng, syntax = random.Random(0), format.tools.syntax
    parts = [*"{}])\\,\"' a", "}}", syntax.tail, syntax.close, syntax.head, text(format)]
    for _ in range(60):
        file = "".join(rng.choices(parts, k=5)).replace("\n", "")
        call = ("write", {"path": file, "text": file})
        assert parse(format, text(format, call), tools=TOOLS) == ("", "", [call])


@pytest.mark.parametrize(
    ("format", "reply", "streamed"),
    [
        (HERMES, "<tool_call>\nread the file\n</tool_call>", ""),
        (HERMES, "So:\n<tool_call>read(a)", ""),
        (HERMES, 'So: <tool_call>{"name": read}', ""),
        (XML, "So: <tool_call>\n<function=read>\npath: a", ""),
        (HARMONY, "<|channel|>commentary to=functions.read<|message|>path: a", ""),
        (*edited(HERMES, '", "limit"', '" "limit"')[:2], '{"path": "a.txt'),
        (*edited(HERMES, '", "limit"', '"}, "limit"')[:2], '{"path": "a.txt"'),
        (*edited(HERMES, '"}}', "", PATH)[:2], '{"path": "a.txt\\n'),
        (*edited(XML, "<parameter=limit>\n", "")[:2], '{"path": "a.txt'),
        (*edited(XML, "limit>", "path>")[:2], '{"path": "a.txt"'),
    ],
)
def test_a_call_that_cannot_be_read_is_reported_once_and_stays_text(format, reply, streamed):
    assert parse(format, reply, tools=TOOLS) == ("", reply, [])
    *others, last = events(format, reply)
    assert "".join(event.text for event in others if event.kind == "arguments") == streamed
    assert [event.kind for event in others if event.kind != "arguments"] == ["begin"] * bool(others)
    assert (last.kind, reply[last.site.position]) == ("abandon", "<")


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (HERMES, "Put it in <tool_call> tags."),
        (HERMES, OBJECT),
        (HERMES, f"Send {OBJECT} to it."),
        (HERMES, f"<example>{OBJECT}</example>"),
        (XML, "Use <tool_call><function=NAME> or <function=read> for it."),
        (GLM, "Put it in <tool_call> tags"),
        (GLM, "Put it between <tool_call> and </tool_call>."),
        (GLM, "read"),
        (MISTRAL, "It writes [TOOL_CALLS] first"),
        (GEMMA, "You can call:read{limit:5} now."),
        (HARMONY, "<|channel|>final<|message|>Yes."),
        (PYTHON, "[see(above)]"),
    ],
)
def test_a_mention_is_text_and_asks_for_no_correction(format, reply):
    assert (parse(format, reply, tools=TOOLS), events(format, reply)) == (("", reply, []), [])


@pytest.mark.parametrize("format", [HERMES, XML, GLM, GEMMA, PYTHON])
def test_a_fragment_has_the_position_at_which_its_raw_text_ends(format):
    reply = text(format)
    ends = {event.text: reply[: event.position] for event in events(format, reply)}
    assert ends["x"].endswith("a.tx")
    assert ends["5"].endswith(("5", "5\n</parameter>", "5</arg_value>"))


def put(format, schema, written):
    tools = [Tool("put", "", schema)]
    [(_, arguments)] = parse(format, written, tools=tools)[2]
    return json.dumps(arguments["key"])


def under(key, **rest):
    return {"properties": {"key": key}, **rest}


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (under({"type": ["string", "number"]}), "3.10", "3.10"),
        (under({"type": ["string", "number"]}), "3.5", 3.5),
        (under({"type": ["string", "integer"]}), "3.5", "3.5"),
        (under({}), "1e5", "1e5"),
        (under({"type": "number"}), "3.10", 3.1),
        (under({"type": "int"}), " 5 ", 5),
        (under({"type": "boolean"}), "FALSE", False),
        (under({"type": "object"}), "{'a': None}", {"a": None}),
        (under({"enum": ["1", 2]}), "1", "1"),
        (under({"anyOf": [TEXT, {"type": "array"}]}), "2024", "2024"),
        (under({"anyOf": [TEXT, {"type": "array"}]}), "{}", "{}"),
        (under({"type": "string", "allOf": [{"minLength": 4}]}), "8001", "8001"),
        (under({"allOf": [{"type": ["string", "integer"]}, TEXT]}), "1", "1"),
        (under({"$ref": "#/x/a~1b/0"}, x={"a/b": [TEXT]}), "1", "1"),
        ({"oneOf": [under(TEXT), {"properties": {"other": INTEGER}}]}, "1", "1"),
        ({"$ref": "#/$defs/a", "$defs": {"a": under(TEXT)}}, "1", "1"),
        ({"additionalProperties": TEXT}, "true", "true"),
        ({"patternProperties": {"^k": TEXT, "^x": INTEGER}}, "1", "1"),
        ({"properties": 5}, "1", 1),
    ],
)
def test_a_value_takes_its_type_from_the_whole_schema(schema, written, expected):
    assert put(XML, schema, text(XML, ("put", {"key": written}))) == json.dumps(expected)


@pytest.mark.parametrize(
    ("types", "label", "written", "expected"),
    [
        (["string", "integer"], "true", "12", '"12"'),
        (["string", "number"], "false", "3.10", "3.1"),
        (["string", "null"], "true", "null", '"null"'),
        ("integer", "true", "12", "12"),
        ("string", "false", "12", '"12"'),
    ],
)
def test_the_models_label_decides_where_the_schema_allows_it(types, label, written, expected):
    reply = text(LABELLED, ("put", {"key": written})).replace("{type}", label)
    assert put(LABELLED, under({"type": types}), reply) == expected


def test_a_keyword_takes_its_type_from_the_schema():
    assert put(PYTHON, under(TEXT), "[put(key=3.10)]") == '"3.10"'
    assert put(PYTHON, under(INTEGER), "[put(key='5')]") == "5"


def test_an_item_takes_the_type_of_its_place():
    schema = {"prefixItems": [TEXT], "items": INTEGER}
    found = [types_of(options_of(key, [schema], schema)) for key in ("0", "1", "")]
    assert found == [{"string"}, {"integer"}, {"string", "integer"}]


def test_a_schema_that_would_take_too_long_gives_no_type():
    wide = {"allOf": [{"anyOf": [{f"a{i}": 1}, {f"b{i}": 1}]} for i in range(60)]}
    loop = {"anyOf": [{"$ref": "#"}, TEXT]}
    slow = {"patternProperties": {"^(a+)+$": TEXT}}
    assert (alternatives(wide, wide), alternatives(loop, loop)) == ([{}], [TEXT])
    assert options_of("a" * 60 + "b", [slow], slow) == [TEXT]
