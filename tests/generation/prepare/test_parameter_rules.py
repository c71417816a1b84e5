"""The second promise: a parameter takes effect, or the caller is told by name that it did not."""

from pathlib import Path

import pytest

import endturn
from tests.support.models import CAT, END_OF_TURN, VOCAB_SIZE, force
from tests.support.server import Server, refusal, wait_until

WARN = {"X-Endturn-On-Unsupported": "warn"}
ERROR = {"X-Endturn-On-Unsupported": "error"}
JSON = {"response_format": {"type": "json_object"}}


def message(**fields):
    return {"messages": [{"role": "user", "content": "Hi", **fields}]}


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": None, "stop": "", "logit_bias": {}, "stream_options": None, "n": 1},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False},
        {"reasoning_effort": "none", "enable_thinking": False, "store": False},
        {"user": "u", "metadata": {"a": "b"}, "verbosity": "low", "prompt_cache_key": "k"},
        {"modalities": ["text"], "response_format": {"type": "text"}, "top_logprobs": 0},
        {"unheard_of": None, "also_new": [], "length_penalty": 1, "return_context_logits": False},
        {"max_tokens": 10**9, **force(END_OF_TURN)},
        {"tool_choice": "", "stream_options": [], "guided_decoding": {"json_object": False}},
        {"max_tokens": 1, "max_completion_tokens": 1},
    ],
)
def test_values_that_ask_for_nothing_are_accepted(transformers_server, fields):
    reply = transformers_server.post_chat(**fields)
    assert (reply.status_code, reply.headers.get("x-endturn-ignored")) == (200, None)


def test_unknown_switch_that_is_off_is_served_and_named(transformers_server):
    reply = transformers_server.post_chat(web_mode=False, chat_template_kwargs={"think": False})
    assert reply.status_code == 200
    assert reply.headers["x-endturn-ignored"] == "web_mode, chat_template_kwargs.think"


NOT_APPLIED = [
    ({"temprature": 0}, "unknown_parameter", "temprature"),
    (message(nmae="x"), "unknown_parameter", "messages[0].nmae"),
    (message(role="assistent"), "unknown_parameter", "messages[0].role"),
    ({"response_format": {"typo": 1}}, "unknown_parameter", "response_format.typo"),
    (
        {"guided_decoding": {"regex": "a", "backend": "x"}},
        "unknown_parameter",
        "guided_decoding.backend",
    ),
    (
        message(content=[{"type": "input_audio", "input_audio": {"data": "x"}}]),
        "unsupported_parameter",
        "messages[0].content[0]",
    ),
    ({"store": True}, "unsupported_parameter", "store"),
    ({"modalities": ["audio"]}, "unsupported_parameter", "modalities"),
    ({"reasoning_effort": "high"}, "unsupported_parameter", "reasoning_effort"),
    ({"enable_thinking": True}, "unsupported_parameter", "enable_thinking"),
    ({"chat_template_kwargs": {"a": 1}}, "unsupported_parameter", "chat_template_kwargs.a"),
    ({"stream_options": {"include_usage": True}}, "unsupported_parameter", "stream_options"),
    ({"top_logprobs": 2}, "unsupported_parameter", "top_logprobs"),
    ({"top_p_min": 0.5}, "unsupported_parameter", "top_p_min"),
    ({"length_penalty": 2}, "unsupported_parameter", "length_penalty"),
    ({"echo": True}, "unsupported_parameter", "echo"),
    ({"num_beams": 2, "stream": True}, "unsupported_parameter", "num_beams"),
    ({"best_of": 2, "stream": True}, "unsupported_parameter", "best_of"),
    ({"beam_width": 2, "presence_penalty": 1}, "unsupported_parameter", "presence_penalty"),
    ({"ignore_eos": True, **JSON}, "unsupported_parameter", "ignore_eos"),
    ({"ignore_eos": True, "end_id": CAT}, "unsupported_parameter", "end_id"),
    ({"beam_width": 2, **JSON}, "unsupported_parameter", "response_format"),
    ({"tool_choice": "required"}, "unsupported_parameter", "tool_choice"),
    (message(role="assistant", audio={"id": "a"}), "unsupported_parameter", "messages[0].audio"),
    ({"next_months": {"a": 1}}, "unknown_parameter", "next_months"),
    ({"maxTokens": 1, "max_tokens": None}, "unknown_parameter", "maxTokens"),
    ({"tpo_p": 0.5}, "unknown_parameter", "tpo_p"),
    ({"seeds": [1], "seed": 1}, "unknown_parameter", "seeds"),
    ({"mirostat": 2}, "unknown_parameter", "mirostat"),
    ({"typical_p": 1.0}, "unknown_parameter", "typical_p"),
    ({"cache_prompt": True}, "unknown_parameter", "cache_prompt"),
    ({"regex": "a"}, "unknown_parameter", "regex"),
    ({"system": "Be brief."}, "unknown_parameter", "system"),
    ({"priority": 1}, "unsupported_parameter", "priority"),
]
NAMED_BY_DEFAULT = {
    *("guided_decoding.backend", "store", "reasoning_effort", "enable_thinking", "stream_options"),
    *("chat_template_kwargs.a", "next_months", "seeds", "typical_p", "cache_prompt", "priority"),
    "echo",
}


@pytest.mark.parametrize(("fields", "code", "param"), NOT_APPLIED)
def test_what_cannot_take_effect_is_refused_or_named(transformers_server, fields, code, param):
    assert refusal(transformers_server.post_chat(headers=ERROR, **fields)) == (400, code, param)
    by_default = transformers_server.post_chat(**fields)
    if param in NAMED_BY_DEFAULT:
        assert (by_default.status_code, by_default.headers["x-endturn-ignored"]) == (200, param)
    else:
        assert refusal(by_default) == (400, code, param)
    served = transformers_server.post_chat(headers=WARN, **fields)
    assert (served.status_code, served.headers["x-endturn-ignored"]) == (200, param)


def test_strict_schema_is_served_when_warning_with_what_is_not_enforced_named(transformers_server):
    schema = {"type": "array", "uniqueItems": True}
    format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    refused = transformers_server.post_chat(response_format=format)
    assert refusal(refused) == (400, "unsupported_parameter", "response_format")
    served = transformers_server.post_chat(headers=WARN, response_format=format)
    assert served.headers["x-endturn-ignored"] == "response_format.uniqueItems"
    assert served.json()["choices"][0]["message"]["content"].startswith("[")


def test_only_objections_refuse_a_parameter():
    """Any other place would refuse it in warn mode too."""
    sources = Path(endturn.__file__).parent.rglob("*.py")
    places = [path.name for path in sources if 'code="unsupported_parameter"' in path.read_text()]
    assert places == ["objections.py"]


def test_misspelling_gets_the_nearest_name(transformers_server):
    error = transformers_server.post_chat(temprature=1).json()["error"]
    assert error["message"] == "temprature: unknown parameter. Did you mean 'temperature'?"


@pytest.mark.parametrize("name", ["pad_ids", "client_metadata", "container"])
def test_no_suggestion_is_far_off_or_invalid_on_the_route(transformers_server, name):
    error = transformers_server.post_chat(headers=ERROR, **{name: 1}).json()["error"]
    assert error["message"] == f"{name}: unknown parameter."


@pytest.mark.slow
def test_new_field_is_logged_once_and_counted_under_a_bounded_label(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        for _ in range(3):
            assert server.post_chat(next_months=1).headers["x-endturn-ignored"] == "next_months"
        for i in range(4):
            server.post_chat(**{f"field_{i}_{j}": 1 for j in range(30)})
        counter = "endturn_parameters_ignored_total"
        wait_until(lambda: server.metric(counter) == 123, "all are counted")
        assert server.metric(counter, parameter="next_months") == 3
        assert server.http.get("/metrics").text.count(f"{counter}{{") == 33
        assert server.log.count("next_months") == 1


def test_ignored_name_stays_text_in_the_header_and_the_log(transformers_server):
    reply = transformers_server.post_chat(headers=WARN, **{"a\r\nSet-Cookie: é": 1})
    assert reply.headers["x-endturn-ignored"] == "a%0D%0ASet-Cookie%3A%20%C3%A9"
    assert "\nSet-Cookie" not in transformers_server.log


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 2.1}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": None, "max_new_tokens": -2}, "max_new_tokens"),
        ({"max_new_tokens": 2}, "max_new_tokens"),
        ({"min_length": 2}, "min_length"),
        ({"logit_bias": {"5": "high"}}, "logit_bias.5"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        ({"stop": [1]}, "stop[0]"),
        ({"n": 10**6}, "n"),
        ({"n": 2, "best_of": 1}, "best_of"),
        ({"n": 3, "beam_width": 2}, "n"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (message(content=[{"type": "text", "text": 1}]), "messages[0].content[0].text"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message"),
    ],
)
def test_bad_value_is_refused_by_name_even_when_warning(transformers_server, fields, param):
    status, _, named = refusal(transformers_server.post_chat(headers=WARN, **fields))
    assert (status, named) == (400, param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        (
            {"logit_bias": dict.fromkeys(range(1000), 1), "bad_token_ids": [*range(990, 1030)]},
            "logit_bias",
        ),
        ({"embedding_bias": [1.0] * 1025}, "embedding_bias"),
        ({"allowed_token_ids": list(range(1025))}, "allowed_token_ids"),
        ({"allowed_token_ids": [CAT], "bad_token_ids": [CAT]}, "allowed_token_ids"),
        ({"stop_token_ids": list(range(128)), "min_tokens": 1}, "stop_token_ids"),
        ({"stop_token_ids": list(range(1000, 1120)), "min_tokens": 1}, "stop_token_ids"),
        ({"bad_words": [f"{i}123456789" for i in range(100)]}, "bad_words"),
        ({"seed": 2**64}, "seed"),
        ({"top_k": 2**63}, "top_k"),
        *(({name: [VOCAB_SIZE]}, name) for name in ("stop_token_ids", "bad_token_ids")),
        ({"end_id": VOCAB_SIZE}, "end_id"),
    ],
)
def test_value_that_would_kill_vllms_core_is_refused(server, fields, param):
    status, _, named = refusal(server.post_chat(**fields))
    assert (status, named) == (400, param)


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 2**63 - 1, "n": 2},
        {"seed": 2**64 - 1},
        {"seed": 3.0, "max_tokens": 2.0, "top_k": 5.0},
        {"top_p": 0},
        {"top_p": 1e-300, "min_p": 1e-300},
        {"temperature": 1e-300},
        {"temperature": 1e-6, "embedding_bias": {"7": 1e30}, "repetition_penalty": 0.01},
        {"top_k": 2**31 - 1},
        {"allowed_token_ids": [CAT], "no_repeat_ngram_size": 1, "max_tokens": 3},
    ],
)
def test_extreme_legal_value_leaves_the_engine_answering(server, fields):
    assert server.post_chat(**{"temperature": 1, **fields}).status_code == 200
    assert server.chat(max_tokens=1, **force(CAT)).choices[0].message.content == " cat"


def test_minus_one_means_no_seed(server):
    first, second = (server.complete(temperature=2, seed=-1).choices[0].text for _ in range(2))
    assert first != second


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"temperature": 0, "temprature": 1}, 400),
        ({"temperature": 1, "temprature": 1}, 200),
        ({"seed": 1, "speed": 2}, 200),
    ],
)
def test_lookalike_beside_the_real_field_is_refused_only_as_a_rival(
    transformers_server, fields, status
):
    assert transformers_server.post_chat(**fields).status_code == status


def test_parameter_list_tells_aliases_range_default_and_support(server):
    listed = {entry["name"]: entry for entry in server.http.get("/v1/parameters").json()["data"]}
    assert listed["max_tokens"]["aliases"] == ["max_completion_tokens", "max_new_tokens"]
    assert listed["temperature"]["range"] == {"minimum": 0, "maximum": 2}
    assert (listed["top_p"]["default"], listed["top_p"]["supported"]) == (1, True)
    assert listed["pad_id"]["supported"] is False
