"""An effort or a switch reaches whatever control the template has, or is named."""

import pytest

from endturn.core.errors import RequestError
from tests.generation.prepare.chatting import Chatter, says

SWITCH = "{{ 'on' if thinking else 'off' }}"
INVERTED = "{{ 'off' if skip_thinking else 'on' }}"
WORDS = "{{ 'on' if thinking_mode == 'enabled' else 'off' }}"
BUDGET = "{{ thinking_budget | default(-1) }}"
EFFORT = "{{ reasoning_strength | default('medium') }}"
FEW_LEVELS = (
    "{% set level = reasoning_effort | default('high') %}"
    "{{ level if level in ['low', 'high'] else raise_exception('No.') }}"
)
HISTORY = "{{ 'cleared' if clear_thinking else 'kept' }}"


def chatter(control):
    return Chatter("{% for m in messages %}{{ m.content }}{% endfor %}|" + control)


@pytest.mark.parametrize(
    ("control", "fields", "shown", "named"),
    [
        (SWITCH, {"enable_thinking": True}, "on", []),
        (SWITCH, {"chat_template_kwargs": {"enable_thinking": True}}, "on", []),
        (SWITCH, {"reasoning_effort": "high"}, "on", []),
        (
            SWITCH,
            {"reasoning_effort": "high", "enable_thinking": False},
            "off",
            ["reasoning_effort"],
        ),
        (INVERTED, {"reasoning_effort": "none"}, "off", []),
        (WORDS, {"enable_thinking": True}, "on", []),
        (BUDGET, {"enable_thinking": False}, "0", []),
        (BUDGET, {"enable_thinking": True}, "-1", []),
        (BUDGET, {"reasoning_effort": "low"}, "1024", []),
        (EFFORT, {"reasoning_effort": "low"}, "low", []),
        (EFFORT, {"chat_template_kwargs": {"reasoning_effort": "high"}}, "high", []),
        (FEW_LEVELS, {"reasoning_effort": "low"}, "low", []),
        (FEW_LEVELS, {"reasoning_effort": "medium"}, "high", ["reasoning_effort"]),
        (HISTORY, {"enable_thinking": True}, "kept", ["enable_thinking"]),
        ("", {"reasoning_effort": "high"}, "", ["reasoning_effort"]),
        ("", {"reasoning_effort": "none"}, "", []),
    ],
)
def test_control_is_reached_or_the_field_is_named(control, fields, shown, named):
    chat = chatter(control)
    assert (chat.prompt(says("user", "Hi"), **fields), chat.ignored) == (f"Hi|{shown}", named)


def test_two_settings_of_one_control_must_agree():
    fields = {"enable_thinking": True, "chat_template_kwargs": {"thinking": False}}
    with pytest.raises(RequestError, match="disagrees"):
        chatter(SWITCH).prompt(says("user", "Hi"), **fields)
