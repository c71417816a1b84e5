"""The remote engine's requests and replies, beyond the sampling parameters."""

import pytest

from tests.support.media import asking, encoded, film, part, tone
from tests.support.models import CAT, END_OF_TEXT, END_OF_TURN
from tests.support.server import refusal
from tests.upstreams.conversation import CALLS, HISTORY, IMAGE, SCHEMA, WEATHER, picture
from tests.upstreams.upstream import HANG, KEY, answer, openai_stream, piece, relay

STRICT = {"X-Endturn-On-Unsupported": "error"}
SPOKEN = {"type": "input_audio", "input_audio": {"data": encoded(tone(0.1)), "format": "wav"}}
FOR_TEMPLATES = [
    ({"chat_template_kwargs": {"mood": "calm"}}, "chat_template_kwargs.mood"),
    ({"enable_thinking": True}, "enable_thinking"),
    ({"continue_final_message": True}, "continue_final_message"),
    ({"add_generation_prompt": False}, "add_generation_prompt"),
]


def call(index, arguments, **head):
    function = {"name": head.pop("name", None), "arguments": arguments}
    return piece(tool_calls=[{"index": index, "function": function, **head}])


def test_answer_and_usage_come_back(to_openai, upstream):
    reply = to_openai.chat()
    [choice], usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == ("Hello", "stop")
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (10, 4)
    [received] = upstream.received
    assert received.path == "/v1/chat/completions"
    assert received.headers["authorization"] == f"Bearer {KEY}"


def test_stream_of_several_choices_ends_with_the_usage(to_openai, upstream):
    *chunks, last = to_openai.chat(n=2, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    texts = ["".join(c.delta.content or "" for c in choices if c.index == i) for i in range(2)]
    assert (texts, last.usage.completion_tokens) == (["Hello", "Hello"], 3)


def test_unicode_line_separators_are_just_text(to_openai, upstream):
    upstream.will(answer("chat/completions", "a\u2028b\x85c"))
    assert to_openai.chat().choices[0].message.content == "a\u2028b\x85c"


@pytest.mark.parametrize(("prompt", "choices"), [("a", 1), ([7, 8], 1), (["a", "b"], 2)])
def test_texts_and_token_ids_go_to_completions(to_openai, upstream, prompt, choices):
    reply = to_openai.complete(prompt, max_tokens=None)
    assert [choice.text for choice in reply.choices] == ["Hello"] * choices
    assert (upstream.body["prompt"], upstream.body["max_tokens"]) == (prompt, 16)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": HISTORY},
        {"messages": picture(IMAGE)},
        {"messages": asking(SPOKEN, part("audio", tone(0.1)), part("video", film(2)))},
        {"tools": [WEATHER], "tool_choice": "none"},
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"response_format": {"type": "json_object"}},
        {"response_format": SCHEMA},
        {"reasoning_effort": "low"},
    ],
)
def test_chat_field_is_carried(to_openai, upstream, fields):
    assert to_openai.post_chat(**fields).status_code == 200
    assert {name: upstream.body[name] for name in fields} == fields


def test_vllm_is_shown_no_tool_that_it_must_not_call(to_vllm, upstream):
    assert to_vllm.post_chat(tools=[WEATHER], tool_choice="none").status_code == 200
    assert "tools" not in upstream.body


@pytest.mark.parametrize(("fields", "name"), FOR_TEMPLATES)
def test_template_setting_needs_vllm(to_openai, to_vllm, upstream, fields, name):
    assert refusal(to_openai.post_chat(STRICT, **fields)) == (400, "unsupported_parameter", name)
    assert to_vllm.post_chat(**fields).status_code == 200
    assert fields.items() <= (upstream.body | upstream.body.get("chat_template_kwargs", {})).items()


def test_switch_that_is_off_is_named_and_served(to_openai, upstream):
    response = to_openai.post_chat(enable_thinking=False)
    assert (response.status_code, response.headers["x-endturn-ignored"]) == (200, "enable_thinking")


def test_upstream_is_not_asked_to_fetch_from_a_host_that_is_not_allowed(to_openai, upstream):
    response = to_openai.post_chat(messages=picture(f"{upstream.url}/cat.png"))
    assert refusal(response) == (400, "unsupported_parameter", "messages[0].content[1]")
    assert not upstream.received


def test_reasoning_and_calls_are_put_together(to_openai, upstream):
    upstream.will(
        openai_stream(
            piece(reasoning_content="Two cities."),
            call(0, '{"city": ', id="a", name="weather"),
            call(1, '{"city": "Rome"}', id="b", name="weather"),
            call(0, '"Oslo"}'),
            piece("stop"),
        )
    )
    [choice] = to_openai.chat(tools=[WEATHER]).choices
    assert [made.model_dump() for made in choice.message.tool_calls] == CALLS
    assert (choice.message.reasoning, choice.finish_reason) == ("Two cities.", "tool_calls")


def test_call_that_the_limit_broke_is_content(to_openai, upstream):
    upstream.will(openai_stream(call(0, '{"ci', id="a", name="weather"), piece("length")))
    [choice] = to_openai.chat(tools=[WEATHER]).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")
    assert choice.message.content == '{"name": "weather", "arguments": {"ci'


@pytest.mark.parametrize(
    ("theirs", "ours", "stop_reason"),
    [
        ("eos", "stop", None),
        ("STOP", "stop", None),
        ("model_length", "length", None),
        ("tool_calls", "stop", None),
        ("bored", "stop", "bored"),
    ],
)
def test_finish_reason_is_translated(to_openai, upstream, theirs, ours, stop_reason):
    upstream.will(openai_stream(piece(content="Yes"), piece(theirs)))
    [choice] = to_openai.chat().choices
    assert (choice.finish_reason, choice.stop_reason) == (ours, stop_reason)


@pytest.mark.parametrize(
    "event",
    [
        *map(piece, ("abort", "error", "insufficient_system_resource")),
        piece("stop", content=7),
        piece("stop", content=[{"type": "audio"}]),
    ],
)
def test_answer_that_was_given_up_or_is_not_text_is_an_error(to_openai, upstream, event):
    upstream.will(openai_stream(event))
    assert refusal(to_openai.post_chat()) == (502, "upstream_error", None)


@pytest.mark.parametrize("after", [HANG, "not JSON"], ids=["stays open", "goes on"])
def test_done_ends_the_answer(to_openai, upstream, after):
    upstream.will([*answer("chat/completions"), after])
    assert to_openai.chat().choices[0].message.content == "Hello"
    assert after is not HANG or upstream.received[0].abandoned.wait(30)


def test_content_may_be_a_list_of_parts(to_openai, upstream):
    part = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    upstream.will(openai_stream(piece("stop", content=[part, {"type": "text", "text": "Yes"}])))
    message = to_openai.chat().choices[0].message
    assert (message.reasoning, message.content) == ("Hm", "Yes")


@pytest.mark.parametrize("modality", ["audio", "video"])
def test_upstream_is_not_made_to_fetch_or_decode_what_we_would_not(to_openai, upstream, modality):
    for file, code in [
        (f"{to_openai.url.replace('127.0.0.1', 'localhost')}/health", "unsupported_parameter"),
        (b"#EXTM3U\n", f"invalid_{modality}"),
    ]:
        reply = to_openai.post_chat(messages=asking(part(modality, file)))
        assert refusal(reply) == (400, code, "messages[0].content[0]")
    assert not upstream.received


def test_hints_go_to_openai_and_are_named_elsewhere(to_openai, to_vllm, upstream):
    messages = picture(IMAGE)
    messages[0]["content"][1]["image_url"]["detail"] = "low"
    described = SCHEMA["json_schema"] | {"name": "place", "description": "Where"}
    fields = {"service_tier": "flex", "verbosity": "low", "prompt_cache_key": "k", "user": "u"}
    fields |= {"messages": messages, "response_format": SCHEMA | {"json_schema": described}}
    response = to_openai.post_chat(metadata={"a": "b"}, **fields)
    assert upstream.body.items() >= fields.items()
    assert response.headers["x-endturn-ignored"] == "metadata"
    named = to_vllm.post_chat(**fields).headers["x-endturn-ignored"]
    assert (len(named.split(",")), "user" in upstream.body) == (6, False)


def test_anthropics_hints_are_named(to_openai, upstream):
    system = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    body = {"system": system, "messages": HISTORY[1:2], "service_tier": "standard_only"}
    named = to_openai.http.post("/v1/messages", json=body).headers["x-endturn-ignored"]
    assert set(named.replace(",", " ").split()) == {"cache_control", "service_tier"}


def test_past_reasoning_goes_back_under_the_upstreams_own_key(upstream):
    messages = [*HISTORY[:2], HISTORY[2] | {"reasoning": "Hm"}, *HISTORY[3:]]
    with relay("large", upstream.url) as server:
        upstream.will(openai_stream(piece("stop", reasoning_content="So")))
        named = server.post_chat(messages=messages).headers["x-endturn-ignored"]
        assert (named, upstream.body["messages"]) == ("messages[].reasoning", HISTORY)
        assert "x-endturn-ignored" not in server.post_chat(messages=messages).headers
    assert upstream.body["messages"][2] == HISTORY[2] | {"reasoning_content": "Hm"}


def test_refusal_is_an_answer_that_was_filtered(to_openai, upstream):
    upstream.will(openai_stream(piece(refusal="No."), piece("stop")))
    [choice] = to_openai.chat().choices
    assert (choice.message.content, choice.finish_reason) == ("No.", "content_filter")


@pytest.mark.parametrize("count", [0, 1])
def test_logprobs_come_back_with_as_many_alternatives_as_asked(to_openai, upstream, count):
    token = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}
    scored = {"content": [token | {"top_logprobs": [token]}]}
    upstream.will(openai_stream(piece(content="Hi", logprobs=scored), piece("stop")))
    [entry] = to_openai.chat(logprobs=True, top_logprobs=count).choices[0].logprobs.content
    assert entry.model_dump() == token | {"top_logprobs": [token] * count}


def test_end_tokens_are_added_unless_they_are_switched_off(to_vllm, upstream):
    to_vllm.chat()
    assert upstream.body["stop_token_ids"] == [END_OF_TEXT, END_OF_TURN]
    to_vllm.chat(ignore_eos=True, stop_token_ids=[CAT])
    assert upstream.body["stop_token_ids"] == [CAT]


@pytest.mark.parametrize(
    ("asked", "seen"), [([], ("Hi", None)), ([END_OF_TURN], ("Hi<|im_end|>", END_OF_TURN))]
)
def test_end_token_shows_only_to_a_caller_who_named_it(to_vllm, upstream, asked, seen):
    upstream.will(openai_stream(piece("stop", stop_reason=END_OF_TURN, content="Hi<|im_end|>")))
    [choice] = to_vllm.chat(stop_token_ids=asked, include_stop_str_in_output=True).choices
    assert (choice.message.content, choice.stop_reason) == seen


def test_running_usage_is_not_added_up(to_openai, upstream):
    pieces = [piece(content="a"), piece("stop"), piece("stop", 1, content="b")]
    upstream.will([p | {"usage": {"completion_tokens": i}} for i, p in enumerate(pieces, 1)])
    assert to_openai.chat(n=2).usage.completion_tokens == 3


def test_explanation_is_the_request_that_would_be_sent(to_openai, upstream):
    body = {"messages": [{"role": "user", "content": "Hi"}], "top_p": 0.5}
    told = to_openai.http.post("/v1/chat/completions/explain", json=body).json()
    assert (told["prompt"], upstream.received) == (None, [])
    assert told["parameters"]["top_p"] == {"value": 0.5, "source": "request"}
    to_openai.http.post("/v1/chat/completions", json=body)
    assert told["upstream_request"]["body"] == upstream.body
