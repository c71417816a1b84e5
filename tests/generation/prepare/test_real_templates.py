"""Random conversations of the kinds that agents send reach every real template whole."""

import itertools
import json
import random
import re

import pytest

from endturn.model.chat.adapt.probe import find_rules
from endturn.model.chat.adapt.rules import ChatRule
from endturn.model.formats.markers import MARKER
from tests.generation.prepare.chatting import SHARED_TEMPLATES, calls, result, says, shared, tool
from tests.support.shared import needs_shared

pytestmark = needs_shared

TOOLS = [
    tool("bare"),
    tool(
        "awkward",
        nullable={"type": ["string", "null"]},
        choice={"type": "integer", "enum": [1, 2], "default": 1},
        either={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        list={"type": "array"},
        map={"type": "object", "additionalProperties": {"type": "string"}},
    ),
]


def conversation(draw, with_calls):
    """Every word that looks like zq7x must reach the prompt."""
    words = (f"zq{i}x" for i in itertools.count())

    def step():
        ids = [f"{draw.choice(['c', 'call_' * 6])}{i}" for i in range(draw.choice([1, 1, 2, 3]))]
        calls = []
        for each in ids:
            whole = json.dumps({"a": next(words)})
            arguments = draw.choice([whole, whole, whole[:-2], ""])
            calls.append({"id": each, "function": {"name": next(words), "arguments": arguments}})
        text, reasoning = draw.choice([None, next(words)]), draw.choice([None, "Hm."])
        answered = draw.sample(ids, draw.choice([len(ids)] * 5 + [0, 1]))
        turn = says("assistant", text, tool_calls=calls, reasoning=reasoning)
        return [turn, *(result(each, next(words)) for each in answered)]

    roles = [*draw.choices(["system", "developer"], k=draw.randint(0, 2)), "user"]
    kinds = ["user", "user", "system", "developer", "assistant", "assistant", "empty"]
    roles += draw.choices(kinds + (["step"] * 6 + ["tool"]) * with_calls, k=draw.randint(0, 6))
    messages = []
    for role in roles:
        if role == "step":
            messages += step()
        elif role == "empty":
            messages.append(says(draw.choice(["user", "assistant"]), ""))
        else:
            messages.append(
                result("gone", next(words)) if role == "tool" else says(role, next(words))
            )
    return messages + [says("user", next(words))] * (messages[-1]["role"] == "assistant")


@pytest.mark.parametrize("count", [6, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", SHARED_TEMPLATES)
def test_nothing_is_lost_or_refused(case, count):
    chatter, draw = shared(case), random.Random(case)
    takes_calls = ChatRule.CALLS_AS_TEXT not in find_rules(chatter.template, {}).rules
    assert takes_calls == chatter.facts.get("renders_past_calls", takes_calls)
    chatter.prompt(says("user", "Hi"), tools=[tool()], policy="warn")  # Some show no tools.
    tools = TOOLS if takes_calls and not chatter.ignored else []
    for _ in range(count):
        messages = conversation(draw, takes_calls)
        prompt = chatter.prompt(*messages, tools=tools)
        lost = [word for word in re.findall(r"zq\d+x", json.dumps(messages)) if word not in prompt]
        assert (lost, chatter.ignored) == ([], []), messages


@pytest.mark.parametrize("case", SHARED_TEMPLATES)
def test_a_past_answer_may_quote_every_marker_of_the_template(case):
    chatter, ask = shared(case), says("user", "Hi")
    markers = dict.fromkeys(MARKER.findall(chatter.template.source))
    for quote in "`{}`", "{}":
        text = f"Look for {' or '.join(map(quote.format, markers))} in it."
        assert text in chatter.as_read(ask, says("assistant", text), ask)
        step = calls("x", text=text), result("x", "R"), says("assistant", "Done."), ask
        assert text in chatter.as_read(ask, *step, tools=[tool()], policy="warn")


@pytest.mark.parametrize(
    ("case", "fields", "shown"),
    [
        ("gpt-oss-120b", {"reasoning_effort": "high"}, "Reasoning: high"),
        ("deepseek-v3.1", {"reasoning_effort": "high"}, "<think>$"),
        ("deepseek-v3.1", {"reasoning_effort": "none"}, "</think>$"),
        ("kimi-k2.5", {"chat_template_kwargs": {"enable_thinking": False}}, "<think></think>$"),
        ("seed-oss", {"reasoning_effort": "low"}, "1024"),
        ("muse-glimmer", {"reasoning_effort": "low"}, "strength: low"),
    ],
)
def test_thinking_controls_are_reached(case, fields, shown):
    chatter = shared(f"templates/{case}")
    assert re.search(shown, chatter.prompt(says("user", "Hi"), policy="error", **fields))
