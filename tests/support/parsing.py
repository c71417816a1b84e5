"""Runs the reply parser on text, whole or in pieces."""

import json
import random

from endturn.core.conversation import Tool
from endturn.generation.decode.parsing import ReplyParser
from endturn.model.formats.named import FRAMINGS, REASONING_FORMATS, TOOL_FORMATS
from endturn.model.formats.output import Framing, OutputFormat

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
