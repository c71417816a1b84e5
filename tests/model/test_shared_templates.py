"""The formats of real templates, tried on their model-labelled replies."""

import functools
import json
import re

import pytest
from xgrammar.testing import _is_grammar_accept_string as accepts

from endturn.core.conversation import Message
from endturn.model.chat.adapt.apply import adapt
from endturn.model.chat.adapt.probe import find_rules
from endturn.model.chat.template import ChatTemplate
from endturn.model.end_tokens import find_turn_ends
from tests.support.delegation import TOOLS
from tests.support.formats import detect
from tests.support.parsing import parse
from tests.support.shared import SHARED, needs_shared
from tests.support.tool_grammar import grammar

pytestmark = needs_shared

FOLDERS = {path.parent.name: path.parent for path in SHARED.glob("*templates/*/case.json")}
# This one's calls are a name, a line break and JSON, which its template never renders from a call.
CASES = sorted(FOLDERS.keys() - {"glm4-0414"})
# A grammar has these write an object as JSON, a string in double quotes, or keys in schema order.
RESPELT = {"gemma4-31b", "inkling", "lfm2.5", "seed-oss"}
RESPELT |= {"functiongemma", "gemma4-vllm", "lfm2.5-8b-a1b", "minicpm5", "minimax-m3"}
# A grammar has these put other whitespace around or inside a call.
RESPELT |= {"command-r-plus", "hyperclovax-seed-think", "minicpm3", "reka-edge"}


@functools.cache
def opened(name):
    folder = FOLDERS[name]
    case = json.loads((folder / "case.json").read_bytes())
    tokens = {key: case[key] for key in ("bos_token", "eos_token") if case[key]}
    template = ChatTemplate((folder / "chat_template.jinja").read_text(), tokens)
    return case, template, detect(template, end_tokens=case["must_stop"], added=case["tokens"])


def replies(name):
    """Each labelled reply with its prompt, its tools and its text up to the end token."""
    case, template, _ = opened(name)
    needs = find_rules(template, {})
    for output in case["outputs"].values():
        tools = TOOLS if "calls" in output else []
        chat = adapt([Message("user", "Go")], tools, needs)
        prompt = template.render(
            chat.messages,
            tools=chat.tools,
            add_generation_prompt=True,
            variables=output.get("request", {}).get("chat_template_kwargs"),
        )
        text = re.split("|".join(map(re.escape, case["must_stop"])), output["text"])[0]
        yield output, prompt, tools, text


@pytest.mark.parametrize("name", CASES)
def test_each_reply_is_read_right_in_any_split(name):
    case, template, format = opened(name)
    assert not set(find_turn_ends(template, case["tokens"])) & set(case["must_not_stop"])
    for output, prompt, tools, text in replies(name):
        reasoning, content, calls = parse(format, text, prompt=prompt, tools=tools)
        assert calls == [(call["name"], call["arguments"]) for call in output.get("calls", [])]
        assert content.strip() == output.get("content", "")
        assert tools or reasoning == output.get("reasoning", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(CASES) - RESPELT))
def test_a_forced_call_may_be_written_as_the_model_would(name):
    for _, prompt, tools, text in replies(name):
        if tools:
            ebnf = grammar(opened(name)[2], prompt, tools=tools, tool_choice="required")
            assert accepts(ebnf, text), text
            assert not accepts(ebnf, text.replace("save_note", "other"))
