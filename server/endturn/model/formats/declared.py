"""Formats that a checkpoint states itself, in its tokenizer's `response_template`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    load_response_template,
)

from endturn.errors import SetupError, first_line
from endturn.model.chat import samples
from endturn.model.formats.arguments import LooseJson, Markup, Schema, as_json
from endturn.model.formats.calls import CallGrammar, ToolCall, ToolFormat
from endturn.model.formats.reasoning import REASONING_FORMATS, ReasoningFormat
from endturn.model.formats.tools import TOOL_FORMATS

NAME = "response_template"
_THOUGHT_FIELDS = ("thinking", "reasoning_content", "reasoning")


@dataclass(frozen=True, slots=True)
class _TemplateReader:
    template: ResponseTemplate

    def read(
        self, text: str, at: int, schemas: Mapping[str, Schema], *, cut_off: bool
    ) -> tuple[list[ToolCall], int]:
        field = self.template.fields["tool_calls"]
        opening = field.open_re.search(text, at)
        if opening is None or text[at : opening.start()].strip():
            raise ValueError("no call starts here")
        closing = field.close_re and field.close_re.search(text, opening.end())
        if cut_off and not closing:
            raise ValueError("the call is not closed")
        end = closing.end() if closing else len(text)
        tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        found = parse_response(text[at:end], self.template, prefix="", tools=tools)["tool_calls"]
        return _calls(found), end


def _calls(found: Any) -> list[ToolCall]:
    if isinstance(found, list):
        return [call for item in found for call in _calls(item)]
    function = found.get("function", found)
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return [ToolCall(function["name"], as_json(text) or "")]


def load(spec: dict[str, Any]) -> ResponseTemplate:
    try:
        return load_response_template(spec)
    except ValueError as error:
        raise SetupError(
            f"The tokenizer's response_template is not valid: {first_line(error)} "
            "Name the formats with --tool-call-parser and --reasoning-parser."
        ) from None


def declared_tools(template: ResponseTemplate) -> list[ToolFormat]:
    """The known formats that the template reads, since those can be enforced, or else itself."""
    field = template.fields.get("tool_calls")
    if field is None or field.open_re is None:
        return []
    own = ToolFormat(NAME, field.open_re, _TemplateReader(template), spelling=None)
    known = [
        format
        for format in TOOL_FORMATS
        if format.spelling and reads_sample(own, _sample(format.spelling))
    ]
    return known or [own]


def declared_reasoning(template: ResponseTemplate) -> ReasoningFormat | None:
    field = next((template.fields[n] for n in _THOUGHT_FIELDS if n in template.fields), None)
    if field is None or field.open_re is None or field.close_re is None:
        return None
    for known in REASONING_FORMATS:
        if field.open_re.search(f"{known.open}\n") and field.close_re.search(f"\n{known.close}"):
            return known
    if field.open_literals and field.close_literals:
        return ReasoningFormat(NAME, field.open_literals[0], field.close_literals[0])
    return None


def reads_sample(format: ToolFormat, text: str) -> bool:
    """Whether a format finds the first sample call in a text."""
    name = samples.TOOL_NAMES[0]
    calls, _ = format.read(text, {name: samples.TOOLS[0]["function"]["parameters"]})
    return any(json.loads(call.arguments) == {"key": samples.ARGUMENTS[0]} for call in calls)


def _sample(spelling: CallGrammar) -> str:
    value = samples.ARGUMENTS[0]
    match spelling.arguments:
        case Markup(before_key, before_value, after_value):
            arguments = f"{before_key}key{before_value}{value}{after_value}"
        case LooseJson(quote):
            arguments = f"{{key:{quote}{value}{quote}}}"
        case None:
            arguments = json.dumps({"key": value})
    head = spelling.head.replace("INDEX", "0").replace("NAME", samples.TOOL_NAMES[0])
    return "".join((spelling.openers[0], head, arguments, spelling.tail, *spelling.closers))
