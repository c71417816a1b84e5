"""Read the formats that a checkpoint declares in its tokenizer's `response_template`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    load_response_template,
)

from endturn.core.errors import SetupError, first_line
from endturn.model.chat import samples
from endturn.model.formats.delegate import DelegatedTools, ParsedCalls, Step, Tools
from endturn.model.formats.markers import INDEX, KEY, NAME
from endturn.model.formats.named import REASONING_FORMATS, TOOL_FORMATS
from endturn.model.formats.output import ReasoningFormat
from endturn.model.formats.tool_format import CallSyntax, ToolFormat

SOURCE = "response_template"
_REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")


@dataclass(slots=True)
class _Parse:
    template: ResponseTemplate
    tools: Tools
    held: str = ""

    def step(self, text: str, *, last: bool) -> Step:
        text = self.held + text
        found = self.template.fields["tool_calls"].open_re.search(text, partial=not last)
        end = found.start() if found else len(text)
        self.held = text[end:]
        return Step(content=text[:end], calling=bool(found and not found.partial))

    def whole(self, text: str) -> tuple[str, ParsedCalls]:
        message = parse_response(text, self.template, prefix="", tools=list(self.tools))
        return message.get("content") or "", _calls(message.get("tool_calls", []))


@dataclass(frozen=True, slots=True)
class _Parser:
    template: ResponseTemplate

    def start(self, prompt_tail: str, tools: Tools, variables: Mapping[str, Any]) -> _Parse:
        return _Parse(self.template, tools)

    def calls_tag(self, tools: Tools, *, required: bool, parallel: bool) -> None:
        return None


def _calls(found: Any) -> ParsedCalls:
    if isinstance(found, list):
        return [call for item in found for call in _calls(item)]
    function = found.get("function", found)
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return [(function["name"], text)]


def load(spec: dict[str, Any]) -> ResponseTemplate:
    try:
        return load_response_template(spec)
    except ValueError as error:
        raise SetupError(
            f"The tokenizer's response_template is not valid: {first_line(error)} "
            "Name the formats with --tool-call-parser and --reasoning-parser."
        ) from None


def declared_tools(template: ResponseTemplate) -> ToolFormat | DelegatedTools | None:
    """Return the matching named format, which a grammar can enforce, or else a delegate."""
    field = template.fields.get("tool_calls")
    if field is None or field.open_re is None:
        return None
    for format in TOOL_FORMATS:
        if _reads(template, format.syntax):
            return replace(format, source=SOURCE)
    return DelegatedTools(SOURCE, _Parser(template), SOURCE)


def declared_reasoning(template: ResponseTemplate) -> ReasoningFormat | None:
    field = next((template.fields[n] for n in _REASONING_FIELDS if n in template.fields), None)
    if field is None or field.open_re is None or field.close_re is None:
        return None
    for known in REASONING_FORMATS:
        if field.open_re.search(f"{known.open}\n") and field.close_re.search(f"\n{known.close}"):
            return replace(known, source=SOURCE)
    if field.open_literals and field.close_literals:
        markers = field.open_literals[0], field.close_literals[0]
        return ReasoningFormat(SOURCE, *markers, source=SOURCE)
    return None


def _reads(template: ResponseTemplate, syntax: CallSyntax) -> bool:
    """Whether the response template parses a sample call that is written in this syntax."""
    name, key, value = samples.TOOL_NAMES[0], samples.KEYS[0], samples.ARGUMENTS[0]
    text = syntax.sketch().replace("{...}", json.dumps({key: value})).replace("...", value)
    text = text.replace(INDEX, "0").replace(NAME, name).replace(KEY, key)
    try:
        calls = _Parse(template, samples.TOOLS).whole(text)[1]
        found = [(tool, json.loads(arguments)) for tool, arguments in calls]
        return found == [(name, {key: value})]
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
