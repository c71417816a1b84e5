"""Wherever a call goes wrong, in any format, its grammar leads on to a call that fits."""

import json
import random
from dataclasses import replace

import pytest
from jsonschema import validate

from endturn.core.chunk import Chunk, Usage, join_chunks
from endturn.core.conversation import Tool
from endturn.generation.decode.chunk_parser import ChunkParser
from endturn.grammar import tags
from endturn.grammar.continuation import answer_instead, rest_of_call
from endturn.grammar.convert import to_ebnf
from endturn.grammar.schema.narrowing import enforceable
from endturn.model.formats.named import TOOL_FORMATS
from endturn.model.formats.output import Framing, OutputFormat
from endturn.model.formats.tool_format import CallSyntax, Json, Markup, Python, ToolFormat
from tests.grammar.walker import Walker
from tests.support.tool_grammar import WEIGHTS

WALKER = Walker(WEIGHTS | {"\n": 6, "'": 2})  # Free text then ends soon in every format.
ROW = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string"},
        "b": {"enum": ["x", "y"]},
        "rows": {"type": "array", "items": ROW | {"required": ["n"]}, "minItems": 2, "maxItems": 3},
        "z": {"type": "boolean"},
    },
    "required": ["a", "z"],
}
TOOLS = [Tool("f", "", SCHEMA)]
NARROWED = [Tool("f", "", enforceable(SCHEMA, "tools")[0])]
ARGUMENTS = {"rows": [{"s": "hi", "n": 12}, {"n": 3}], "b": "y", "a": "some text", "z": True}
PYTHONIC = ToolFormat("python", (CallSyntax("{name}(", ")", Python(), "<|go|>[", ", ", "]"),))


def written(syntax):
    match syntax.arguments:
        case Markup(before, between, after):
            texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in ARGUMENTS.items()}
            arguments = "".join(
                f"{before}{key}{between}{text}{after}" for key, text in texts.items()
            )
        case Python():
            arguments = ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items())
        case Json(quote):
            arguments = json.dumps(ARGUMENTS).replace('"', quote or '"')
    head = syntax.head.replace("{name}", "f").replace("{index}", "0")
    return syntax.open + head + arguments + syntax.tail + syntax.close


def read(format, text, tools=TOOLS, **options):
    """Return the parser after a turn that is this text, and what it had sent by each character."""
    parser, chunks = ChunkParser(OutputFormat(format), "", tools, None, Usage(), **options), []
    for character in text:
        chunks.append(chunk := Chunk(0, "", []))
        chunk.text = parser.read_token(chunk, character)
    chunks.append(chunk := Chunk(0, "", [], "stop"))
    chunk.text = parser.finish(chunk, "")
    return parser, chunks


def sent(chunks):
    return "".join(delta.arguments for chunk in chunks for delta in chunk.call_deltas or ())


@pytest.mark.parametrize("format", [*TOOL_FORMATS, PYTHONIC], ids=lambda format: format.name)
def test_a_call_that_breaks_off_anywhere_is_completed(format):
    format, rng = replace(format, syntaxes=format.syntaxes[:1]), random.Random(0)
    whole, points = written(format.syntax), {}
    assert json.loads(read(format, whole)[1][-1].tool_calls[0].arguments) == ARGUMENTS
    for length in range(len(whole)):
        parser, chunks = read(format, whole[:length])
        for _, point, _ in parser.faults:
            points[point.string_at or point.position] = point, chunks
    assert len(points) >= 4
    for point, before in points.values():
        kept = whole[: point.position]
        rest = rest_of_call(
            point._replace(name="f"), kept, format, TOOLS, lambda _: NARROWED, ()
        ).tag
        ebnf = to_ebnf("structural_tag", {"format": tags.sequence(rest)}, WALKER.vocabulary)
        texts = list(WALKER.texts(ebnf, rng, 4, limit=800))
        assert texts
        for text in texts:
            parser, chunks = read(format, kept + text)
            assert (parser.faults, join_chunks(chunks).text) == ([], ""), kept + text
            [call] = chunks[-1].tool_calls
            validate(json.loads(call.arguments), SCHEMA)
            assert call.arguments.startswith(sent(before[: point.position]))


@pytest.mark.parametrize("format", [*TOOL_FORMATS, PYTHONIC], ids=lambda format: format.name)
def test_a_barred_call_never_comes_back_and_an_answer_can_take_its_place(format):
    parser, chunks = read(format, written(format.syntax), [], barred=TOOLS)
    whole = join_chunks(chunks)
    assert (whole.text, whole.tool_calls, sent(chunks)) == ("", None, "")
    assert [(fault.point.position, fault.is_barred) for fault in parser.faults] == [(0, True)]
    tag = answer_instead(format, Framing()).tag
    ebnf = to_ebnf("structural_tag", {"format": tags.sequence(tag)}, WALKER.vocabulary)
    texts = list(WALKER.texts(ebnf, random.Random(0), 4, limit=800))
    assert texts
    for text in texts:
        parser, chunks = read(format, text, [], barred=TOOLS)
        assert (parser.faults, join_chunks(chunks).text.strip()) == ([], text.strip())


@pytest.mark.parametrize(
    "syntax",
    [
        CallSyntax("<call>{name}<id>{id}<with>", "</call>"),
        CallSyntax('<call>{"id": "{id}", "name": "{name}", "arguments": ', "}</call>"),
    ],
)
def test_the_models_own_call_id_is_kept_if_it_is_new_and_safe(syntax):
    given = ["aaaaaaaa1", "aaaaaaaa1", "earlier01", "not.for:all", "7", "bbbbbbbb2"]
    text = "".join(written(syntax).replace("{id}", each) for each in given)
    parser, chunks = read(ToolFormat("ids", (syntax,)), text, past_ids={"earlier01"})
    ids = [call.id for call in chunks[-1].tool_calls]
    assert [each for each in ids if each in given] == [ids[0], ids[5]] == [given[0], given[5]]
    assert len(set(ids)) == len(given)
    parser.restart()  # A correction reads the reply again, after its ids have been sent.
    parser.read_token(chunk := Chunk(0, "", [], "stop"), text)
    parser.finish(chunk, "")
    assert [call.id for call in chunk.tool_calls] == ids


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_id_after_the_arguments_is_kept_unless_another_has_been_sent(is_streamed):
    syntax = CallSyntax('<call>{"name": "{name}", "arguments": ', ', "id": "{id}"}</call>')
    text = written(syntax).replace("{id}", "aaaaaaaa1")
    _, chunks = read(ToolFormat("ids", (syntax,)), text, is_streamed=is_streamed)
    first = next(chunk.call_deltas[0].id for chunk in chunks if chunk.call_deltas)
    assert chunks[-1].tool_calls[0].id == (first if is_streamed else "aaaaaaaa1")
