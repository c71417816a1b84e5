"""A conversation's next prompt starts with its last one, or `inspect` says why it does not."""

import asyncio
import datetime

import pytest

from endturn.core.objections import Objections
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.validation import validate
from endturn.model.chat.adapt.probe import find_rules
from endturn.model.chat.prefix import prefix_losses
from tests.generation.prepare.chatting import Chatter, calls, result, says, tool
from tests.support.formats import CHATML_TOOLS, detect

ASK = says("user", "Hi")


def template(shows_old, top=""):
    """A template that shows the reasoning before the last user message only if `shows_old`."""
    return (
        top + "{{ tools | tojson if tools }}{% set seen = namespace(user=0) %}"
        "{% for m in messages if m.role == 'user' %}{% set seen.user = seen.user + 1 %}{% endfor %}"
        "{% for m in messages if m.role != 'system' or m == messages[0] %}<{{ m.role }}>"
        "{% if m.role == 'user' %}{% set seen.user = seen.user - 1 %}{% endif %}"
        "{% if m.reasoning and (not seen.user or " + shows_old + ") %}"
        "<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )


def test_a_system_message_in_a_tool_loop_leaves_the_loops_reasoning_in_place():
    chatter, loop = Chatter(template("false")), [ASK, calls("a", reasoning="Hm."), result("a", "R")]
    before = chatter.prompt(*loop, tools=[tool()]).removesuffix("<end><assistant>")
    after = chatter.prompt(*loop, says("system", "Hurry."), tools=[tool()])
    assert after == f"{before}\n\n[System message: Hurry.]<end><assistant>"
    assert "Hm." in after


def test_a_system_message_stays_apart_from_a_result_where_that_loses_nothing():
    chatter = Chatter(template("true"))
    prompt = chatter.prompt(ASK, calls("a"), result("a", "R"), says("system", "Hurry."))
    assert "R<end><user>Hurry." in prompt


@pytest.mark.parametrize(("shows_old", "before"), [("true", "<end><user>"), ("false", "\n")])
def test_the_reminder_of_a_found_tool_follows_all_results_and_costs_no_reasoning(shows_old, before):
    search = {"type": "tool_search_call", "arguments": {}}
    found = {"type": "tool_search_output", "tools": [{"type": "function", "name": "lamp"}]}
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    items = [ASK, thought, search | {"call_id": "a"}, search | {"call_id": "b"}]
    items += found | {"call_id": "a"}, found | {"call_id": "b", "tools": []}
    fields = {"input": items, "tools": [{"type": "tool_search", "execution": "client"}]}
    chat = validate(ResponsesBody, fields, objections := Objections("error")).to_chat(objections)
    prompt = Chatter(template(shows_old)).renderer.render(chat, objections)
    assert f"No tool was found.{before}Continue. Call lamp if it helps.<end>" in prompt
    assert "Hm." in prompt


@pytest.mark.parametrize("continues", [False, True])
def test_a_templates_clock_stands_at_the_start_of_the_day(continues):
    chatter = Chatter(template("true", "{{ strftime_now('%d %H:%M:%S.%f') }}"))
    days = {datetime.date.today().day}
    prompt = chatter.prompt(ASK, says("assistant", "So"), continue_final_message=continues)
    days.add(datetime.date.today().day)
    assert prompt.startswith(tuple(f"{day:02} 00:00:00.000000" for day in days))


def over_messages(objections, **fields):
    thought = {"type": "thinking", "thinking": "Hm."}
    answer = says("assistant", [thought, {"type": "text", "text": "Yes."}])
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    fields |= {"messages": [ASK, answer, ASK], "context_management": edits}
    body = validate(MessagesBody, fields, objections)
    edited = body.context_edits.apply(body.to_chat(objections), None, None, objections)
    return asyncio.run(edited).chat


def over_responses(objections, context="all_turns", **fields):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    fields |= {"input": [ASK, thought, says("assistant", "Yes."), ASK]}
    fields |= {"reasoning": {"context": context}}
    return validate(ResponsesBody, fields, objections).to_chat(objections)


@pytest.mark.parametrize(
    ("ask", "field"), [(over_messages, "context_management"), (over_responses, "reasoning.context")]
)
@pytest.mark.parametrize(
    ("shows_old", "kwargs", "is_kept"),
    [
        ("preserve_thinking", {}, True),
        ("clear_thinking is false", {}, True),
        ("true", {}, True),
        ("false", {}, False),
        ("preserve_thinking", {"preserve_thinking": False}, False),
    ],
)
def test_old_reasoning_stays_when_asked_for_or_the_caller_is_told(
    ask, field, shows_old, kwargs, is_kept
):
    objections = Objections("auto")
    chat = ask(objections, chat_template_kwargs=kwargs)
    prompt = Chatter(template(shows_old)).renderer.render(chat, objections)
    assert ("Hm." in prompt, objections.ignored) == (is_kept, [] if is_kept else [field])


def test_old_reasoning_goes_when_only_the_current_turns_is_asked_for():
    chat = over_responses(objections := Objections("error"), "current_turn")
    assert "Hm." not in Chatter(template("true")).renderer.render(chat, objections)


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        (CHATML_TOOLS, []),
        (template("true"), []),
        (template("true", "{{ strftime_now('%Y') }}"), ["date"]),
        (template("false"), ["old_reasoning"]),
        (
            template("true", "{{ messages | length }}"),
            ["user_message", "tool_step", "reply_opening"],
        ),
        (template("true") + "{{ 'Answer:' if add_generation_prompt }}", ["reply_opening"]),
    ],
    ids=range(6),
)
def test_what_loses_the_prefix_is_found(source, causes):
    chat_template = Chatter(source).template
    losses = prefix_losses(chat_template, find_rules(chat_template, {}), detect(source))
    assert list(losses) == causes


def test_the_switch_that_keeps_old_reasoning_is_named():
    chat_template = Chatter(template("clear_thinking is false")).template
    losses = prefix_losses(chat_template, find_rules(chat_template, {}), detect(chat_template))
    assert losses["old_reasoning"].endswith("unless clear_thinking is false")
