"""Each marker of a call is dropped or doubled in turn, and no wrong call comes of it."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from endturn.generation.decode.parsing import ReplyParser
from endturn.model.chat.samples import user
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.markers import MARKER, words
from endturn.model.formats.named import TOOL_FORMATS
from tests.support.delegation import TOOLS
from tests.support.formats import detect
from tests.support.parsing import named, written_calls
from tests.support.shared import SHARED, needs_shared

OWN = sorted((Path(__file__).parents[2] / "model" / "templates").glob("*.jinja"))
WITHOUT_TOOLS = ("alternating-roles", "opened-reasoning")
REAL = sorted(path.parent for path in SHARED.glob("*templates/*/case.json"))
CALLS = [
    ("save_note", {"text": "One, two\nthree", "count": 3, "urgent": True, "meta": {"a": ["b"]}}),
    ("find_city", {"city": "Zürich", "zip": "8001"}),
]
SCHEMAS = {tool.name: tool.schema | {"additionalProperties": False} for tool in TOOLS}
TAG = re.compile(rf'<\|"\|>|{MARKER.pattern}|<[^<>\n]+>')


def damaged(text, start, tokens=()):
    """Yield the text with one marker, tag or token from `start` on dropped, and then doubled."""
    spans = {found.span() for token in tokens for found in re.finditer(re.escape(token), text)}
    tags = (found.span() for found in TAG.finditer(text))
    spans |= {(a, b) for a, b in tags if not any(c <= a and b <= d for c, d in spans)}
    for a, b in sorted(span for span in spans if span[0] >= start):
        yield text[:a] + text[b:]
        yield text[:b] + text[a:]


def outcome(format, prompt, pieces):
    """Return the answer, and each call as its name, its arguments and its last event."""
    parser = ReplyParser(format, prompt, TOOLS)
    parts = [*map(parser.feed, pieces), parser.finish(cut_off=False)]
    calls, name, arguments = [], None, ""
    for event in (event for part in parts for event in part.events):
        if event.kind == "begin":
            name = event.text
        elif event.kind == "arguments":
            arguments += event.text
        else:
            calls.append((name, arguments, event.kind))
            name, arguments = None, ""
    return "".join(part.content for part in parts), calls


def faults(format, prompt, text, intended, tokens=()):
    """Return each damaged form of the calls in `text` that is misread, with what was read."""
    _, calls = outcome(format, prompt, [text])
    assert [(name, json.loads(arguments)) for name, arguments, _ in calls] == intended
    syntax = format.tools.syntax
    start = max(0, text.find(words(syntax.open + syntax.head)[0]))
    found = []
    for reply in damaged(text, start, tokens):
        whole = outcome(format, prompt, [reply])
        is_right = outcome(format, prompt, reply) == whole
        for name, arguments, kind in whole[1]:
            # A correction goes on from what was streamed, so that too must be free of markup.
            is_right &= not TAG.search(arguments)
            if kind == "end" and name in SCHEMAS:
                value = json.loads(arguments)
                is_valid = Draft202012Validator(SCHEMAS[name]).is_valid(value)
                is_right &= (name, value) in intended or not is_valid
        found += [] if is_right else [(reply, whole)]
    return found


def faults_of_written_calls(format):
    syntax = format.tools.syntax
    intended = CALLS[: 1 if syntax.separator is None else 2]
    return faults(format, "", written_calls(syntax, intended), intended)


@pytest.mark.parametrize("name", [format.name for format in TOOL_FORMATS])
def test_a_damaged_call_in_a_named_format_is_never_misread(name):
    assert faults_of_written_calls(named(name)) == []


@pytest.mark.parametrize(
    "path", [path for path in OWN if path.stem not in WITHOUT_TOOLS], ids=lambda path: path.stem
)
def test_a_damaged_call_in_a_derived_format_is_never_misread(path):
    template = path.read_text()
    ends = re.findall(r"<\|(?:over|finish|handoff|rest|wait|next|shut|done)\|>", template)
    assert faults_of_written_calls(detect(template, end_tokens=ends)) == []


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("folder", REAL, ids=lambda folder: folder.name)
def test_a_damaged_call_of_a_real_template_is_never_misread(folder):
    case = json.loads((folder / "case.json").read_bytes())
    tokens = {key: case[key] for key in ("bos_token", "eos_token") if case[key]}
    template = ChatTemplate((folder / "chat_template.jinja").read_text(), tokens)
    format = detect(template, end_tokens=case["must_stop"], added=case["tokens"])
    if not (format.tools and (output := case["outputs"].get("calls"))):
        pytest.skip("The template has no format for calls.")
    asked = {"tools": [tool.as_dict() for tool in TOOLS], "add_generation_prompt": True}
    variables = output.get("request", {}).get("chat_template_kwargs")
    prompt = template.probe([user("Go")], **asked, **variables or {}) or ""
    text = re.split("|".join(map(re.escape, case["must_stop"])), output["text"])[0]
    intended = [(call["name"], call["arguments"]) for call in output["calls"]]
    assert faults(format, prompt, text, intended, case["tokens"]) == []
