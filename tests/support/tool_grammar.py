"""Builds the grammar of a reply with tools, with no server."""

import string

from endturn.core.conversation import Tool
from endturn.grammar.convert import to_ebnf
from endturn.grammar.schema.narrowing import enforceable
from endturn.grammar.tool_calls import reply_constraint
from tests.grammar.walker import Walker
from tests.support.parsing import deepseek

SCHEMAS = {
    "f": {"properties": {"days": {"type": "integer"}}, "required": ["days"]},
    "no.arguments": {},
    "texts": {
        "properties": {
            "free": {"type": "string"},
            "short": {"type": "string", "minLength": 1, "maxLength": 3},
            "digits": {"type": "string", "pattern": r"^\d{2}$"},
            "unit": {"$ref": "#/$defs/unit"},
            "maybe": {"type": ["string", "null"]},
        },
        "required": ["short", "unit"],
        "$defs": {"unit": {"enum": ["1", "true", " c"]}},
    },
    "mixed": {
        "properties": {
            "either": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 500}]},
            "list": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
        }
    },
    "map": {"additionalProperties": {"type": "boolean"}, "maxProperties": 1},
}
MARKERS = ["<tool_call>", "</tool_call>", "</think>", "</arg_value>", "</parameter>", '<|"|>']
MARKERS += ["<|end|>", "<|END_THINKING|>", "<channel|>", "<|python_tag|>", "[TOOL_CALLS]"]
WEIGHTS = (
    dict.fromkeys(string.ascii_letters + string.punctuation + deepseek(" \né|_"), 0.1)
    | dict.fromkeys('127"}]', 2)
    | dict.fromkeys("03456 89", 0.1)
    | dict.fromkeys(MARKERS, 1)
)
WALKER = Walker(WEIGHTS)


def tools(*names, **fields):
    return [Tool(name, "", enforceable(SCHEMAS[name], "tools")[0], **fields) for name in names]


def constrain(format, prompt="", **options):
    defaults = {"tools": tools("f"), "tool_choice": "auto", "parallel": True, "answer": None}
    return reply_constraint(format, prompt, **defaults | options)


def grammar(format, prompt="", vocabulary=WALKER.vocabulary, **options):
    constraint = constrain(format, prompt, **options)
    return to_ebnf(constraint.kind, constraint.value, vocabulary)
