"""Runs the reply parser on text, whole or in pieces."""

import json
import random

from endturn.core.conversation import Tool
from endturn.generation.decode.parsing import ReplyParser
from endturn.model.formats.named import FRAMINGS, REASONING_FORMATS, TOOL_FORMATS
from endturn.model.formats.output import Framing, OutputFormat
from endturn.model.formats.tool_format import Json, Markup

ARGUMENTS = {
    "city": ' Zürich 🦉 "old" town\\\n</tool_call>',
    "code": "007",
    "days": 3,
    "exact": True,
    "where": {"near": ["a,b:c", {"x": -1.5}], "title": "}"},
}
TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean"}
PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": TYPES.get(key, "object"), "description": "."} for key in ARGUMENTS
    },
}
TOOLS = [Tool(name, ".", PARAMETERS) for name in ("get-weather", "f")]
CALL = '<tool_call>\n{"name": "f", "arguments": {"days": 3}}\n</tool_call>'


def named(tools=None, reasoning=None, **fields):
    return OutputFormat(
        tools=next((format for format in TOOL_FORMATS if format.name == tools), None),
        reasoning=next((format for format in REASONING_FORMATS if format.name == reasoning), None),
        framing=FRAMINGS.get(reasoning, Framing()),
        **fields,
    )


def calls_in(parts):
    """The name and the arguments' text of each call that was ended."""
    calls, current = [], None
    for kind, text, *_ in (event for part in parts for event in part.events):
        assert kind == "abandon" or (kind == "begin") == (current is None)
        if kind == "begin":
            current = (text, "")
        elif kind == "arguments":
            current = (current[0], current[1] + text)
        else:
            calls += [current] * (kind == "end")
            current = None
    assert current is None
    return calls


def parse_pieces(format, pieces, prompt="", tools=TOOLS, cut_off=False):
    parser = ReplyParser(format, prompt, tools)
    parts = [*map(parser.feed, pieces), parser.finish(cut_off=cut_off)]
    calls = [(name, json.loads(arguments)) for name, arguments in calls_in(parts)]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def parse(format, text, **options):
    """Reasoning, content and calls, which must be the same however the text is split."""
    whole = parse_pieces(format, [text], **options)
    assert parse_pieces(format, list(text), **options) == whole
    rng = random.Random(0)
    for _ in range(4):
        cuts = sorted(rng.choices(range(len(text) + 1), k=5))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse_pieces(format, pieces, **options) == whole
    return whole


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def written_calls(syntax, calls):
    """Write calls, each a name and its arguments, as a model does in this syntax."""
    written = []
    for name, arguments in calls:
        text = syntax.head + "\0" + syntax.tail
        text = text.replace("{name}", name).replace("{index}", "0").replace("{id}", "call00001")
        written.append(text.replace("\0", _written_arguments(syntax.arguments, arguments)))
    return syntax.open + (syntax.separator or "").join(written) + syntax.close


def _written_arguments(style, arguments):
    match style:
        case Markup(before_key, before_value, after_value):
            values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
            return "".join(
                before_key + k + before_value + v + after_value for k, v in values.items()
            )
        case Json(quote):
            return _with_quote_marker(arguments, quote) if quote else json.dumps(arguments)
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


def _with_quote_marker(value, quote):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_with_quote_marker(v, quote)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_with_quote_marker(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)
