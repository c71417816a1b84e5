"""Tool calls and reasoning in chat."""

import json

import pytest

from tests.dialects.weather import BUSY_TURN, CHAT_TOOL, QUESTION, SCHEMA, call_text
from tests.support.models import CAT, force
from tests.support.openapi import violations
from tests.support.scripted import say
from tests.support.server import events, refusal
from tests.support.shared import needs_shared
from tests.support.tool_turns import turn

TIME_TOOL = {"type": "function", "function": {"name": "get_time"}}
NO_THOUGHT = {"enable_thinking": False}


@pytest.mark.parametrize("stream", [False, True])
def test_required_call_fits_the_schema_whatever_the_model_prefers(agent_server, stream):
    fields = {"tools": [CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    _, content, [(name, arguments)], finish = turn(
        agent_server, QUESTION, stream, **fields, **force(CAT)
    )
    assert (content, name, finish) == ("", "get_weather", "tool_calls")
    assert arguments in ({"city": "Paris"}, {"city": "Madrid"})


def test_named_call_goes_to_that_tool(agent_server):
    fields = {"tools": [CHAT_TOOL, TIME_TOOL], "tool_choice": TIME_TOOL}
    assert turn(agent_server, QUESTION, False, **fields)[2:] == ([("get_time", {})], "tool_calls")


def test_past_function_call_reaches_the_prompt_as_a_tool_call_does(agent_server):
    function = {"name": "get_weather", "arguments": '{"city": "Paris"}'}

    def prompt(call, result):
        asked = {"role": "user", "content": QUESTION}
        history = [asked, {"role": "assistant", **call}, {"content": "sunny", **result}]
        return agent_server.chat(history, max_tokens=1, return_token_ids=True).prompt_token_ids

    old = prompt({"function_call": function}, {"role": "function", "name": "get_weather"})
    new = prompt({"tool_calls": [{"id": "c", "function": function}]}, {"role": "tool"})
    assert old == new


def test_tool_result_reaches_the_prompt(agent_server, tokenizer):
    call = {"id": "c", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    history = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "sunny<|im_end|>"},
    ]
    ids = agent_server.chat(history, max_tokens=1, return_token_ids=True).prompt_token_ids
    assert call_text("Paris") in tokenizer.decode(ids)
    assert "sunny<|im_end|>" in tokenizer.decode(ids, skip_special_tokens=True)


PARIS, MADRID = (("get_weather", {"city": city}) for city in ("Paris", "Madrid"))
BROKEN = '<tool_call>\n{"name": "get_weather", "arguments": {city}}\n</tool_call>'
TURNS = {
    "a thought, a remark and two calls": (
        BUSY_TURN,
        {},
        ("Hm.", "Let me look.", [PARIS, MADRID], "tool_calls"),
    ),
    "no call": ("Sunny.", NO_THOUGHT, ("", "Sunny.", [], "stop")),
    "a malformed call is content": (BROKEN, NO_THOUGHT, ("", BROKEN, [], "stop")),
    "a call that is cut off": (
        call_text("Paris"),
        {"max_tokens": 6, **NO_THOUGHT},
        ("", "<tool_call>\n", [], "length"),
    ),
    "tool_choice none": (
        f"So.{call_text('Paris')}",
        {"tool_choice": "none", **NO_THOUGHT},
        ("", "So.", [], "stop"),
    ),
    "a stop string applies to the answer only": (
        "a STOP b</think>c STOP d",
        {"stop": " STOP"},
        ("a STOP b", "c", [], "stop"),
    ),
    "a stop string leaves a call whole": (
        call_text("Paris"),
        {"stop": "Paris", **NO_THOUGHT},
        ("", "", [PARIS], "tool_calls"),
    ),
    "a call in reasoning that is never closed": (
        f"Hm.{call_text('Paris')}",
        {},
        ("Hm.", "", [PARIS], "tool_calls"),
    ),
    "a special token that the model spells stays": (
        "a<\0|im_start|>b",
        NO_THOUGHT,
        ("", "a<|im_start|>b", [], "stop"),
    ),
    "special tokens stay hidden": ("a<|im_start|>b", NO_THOUGHT, ("", "ab", [], "stop")),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", TURNS)
def test_turn_is_read(scripted, case, stream):
    text, fields, expected = TURNS[case]
    assert turn(scripted, say(text), stream, tools=[CHAT_TOOL], **fields) == expected


def test_usage_counts_reasoning_tokens(scripted, tokenizer):
    thought = "One, two, three</think>"
    usage = scripted.chat(say(f"{thought} Four"), max_tokens=50).usage
    assert usage.completion_tokens_details.reasoning_tokens == len(tokenizer.encode(thought))
    assert usage.completion_tokens == len(tokenizer.encode(thought)) + 2


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"reasoning_effort": "low"}, "Effort: low\n<think>\n"),
        ({"reasoning_effort": "none"}, "</think>\n\n"),
        ({"chat_template_kwargs": NO_THOUGHT}, "</think>\n\n"),
        ({"enable_thinking": True}, "assistant\n<think>\n"),
    ],
)
def test_reasoning_settings_reach_the_template(scripted, tokenizer, fields, ending):
    ids = scripted.chat(say(""), return_token_ids=True, **fields).prompt_token_ids
    assert tokenizer.decode(ids).endswith(ending)


@pytest.mark.slow
def test_grammar_waits_for_the_end_of_a_real_models_reasoning(tmp_path, tokenizer):
    from tests.support.models import SMOL
    from tests.support.server import Server

    template = tokenizer.chat_template + "{% if add_generation_prompt %}<think>\n{% endif %}"
    with Server(SMOL, "--chat-template", template) as server:
        fields = {"structured_outputs": {"choice": ["yes"]}}
        assert turn(server, "Hi", False, max_tokens=3, **fields, **force(CAT))[:2] == (
            "cat cat cat",
            "",
        )
        prefilled = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "<think>\nHm.\n</think>"},
        ]
        got = turn(server, prefilled, False, continue_final_message=True, **fields, **force(CAT))
        assert got == ("", "yes", [], "stop")


def test_template_that_would_drop_the_tools_says_what_to_do(transformers_server):
    reply = transformers_server.post_chat(tools=[CHAT_TOOL])
    assert refusal(reply) == (400, "unsupported_parameter", "tools")
    assert "chatml-tools" in reply.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CHAT_TOOL], "tool_choice": TIME_TOOL}, "tool_choice"),
        ({"tools": [CHAT_TOOL, CHAT_TOOL]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0].type"),
        (
            {
                "tools": [
                    TIME_TOOL,
                    {"function": {"name": "f", "strict": True, "parameters": SCHEMA | {"not": {}}}},
                ]
            },
            "tools[1]",
        ),
    ],
)
def test_tools_that_cannot_work_are_refused(agent_server, fields, param):
    status, _, named = refusal(agent_server.post_chat(**fields))
    assert (status, named) == (400, param)


@needs_shared
def test_calls_fit_openais_schema(scripted):
    body = {"messages": [{"role": "user", "content": say(BUSY_TURN)}], "tools": [CHAT_TOOL]}
    whole = scripted.post_chat(**body, max_tokens=None).json()
    assert violations("CreateChatCompletionResponse", whole) == []
    *chunks, _ = events(scripted.post_chat(**body, max_tokens=None, stream=True))
    name = "CreateChatCompletionStreamResponse"
    assert [v for chunk in chunks for v in violations(name, json.loads(chunk))] == []


def test_allowed_tools_are_the_only_ones_that_can_be_called(agent_server):
    def among(*tools):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}
        return {"tools": [CHAT_TOOL, TIME_TOOL], "tool_choice": choice}

    fields = among(TIME_TOOL) | NO_THOUGHT | {"parallel_tool_calls": False}
    assert turn(agent_server, QUESTION, False, **fields)[2] == [("get_time", {})]
    missing = among({"type": "function", "function": {"name": "get_tide"}})
    assert refusal(agent_server.post_chat(**missing))[::2] == (400, "tool_choice.allowed_tools")


def test_tools_that_expand_too_far_are_refused(scripted):
    either = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(9)]
    function = {"strict": True, "parameters": {"type": "object", "allOf": either}}
    tools = [{"type": "function", "function": function | {"name": f"f{i}"}} for i in range(100)]
    reply = scripted.post_chat(tools=tools, truncate_prompt_tokens=50)
    assert refusal(reply) == (400, "limit_exceeded", "tools")
    assert "--max-tool-grammar-bytes" in reply.text
