"""Tool calls in the many shapes that upstreams stream them."""

import json
import threading

import anthropic
import pytest

from tests.support.server import refusal
from tests.upstreams.upstream import anthropic_stream, block, openai_stream, piece

OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
HI = [{"role": "user", "content": "Hi"}]


def part(arguments, name=None, **head):
    return piece(tool_calls=[{"function": {"name": name, "arguments": arguments}, **head}])


def first(arguments, **head):
    return part(arguments, "weather", **head)


def use(index, *pieces):
    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    return block(index, {"type": "tool_use", "id": f"c{index}", "name": "weather"}, *deltas)


SHAPES = {
    "no index": [first("", id="a"), part(OSLO[:11]), part(OSLO[11:]), first(ROME, id="b")],
    "no index or id": [first(OSLO[:11]), part(OSLO[11:]), first(ROME)],
    "one index": [first(OSLO, index=0, id="a"), first(ROME, index=0, id="b")],
    "one id": [first(OSLO, index=0, id="a"), first(ROME, index=1, id="a")],
    "interleaved": [
        *(first(OSLO[:11], index=0, id="a"), first(ROME[:11], index=1, id="b")),
        *(part(ROME[11:], index=1), part(OSLO[11:], index=0)),
    ],
    "interleaved by id": [
        *(first(OSLO[:11], id="a"), first(ROME[:11], id="b")),
        *(part(OSLO[11:], id="a"), part(ROME[11:], id="b")),
    ],
    "head repeated": [
        *(first(text, index=0, id="a") for text in (OSLO[:11], OSLO[11:], "")),
        first(ROME, index=1, id="b"),
    ],
    "new id each time": [
        first(OSLO[:11], index=0, id="a"),
        part(OSLO[11:], index=0, id="x"),
        first(ROME, index=1),
    ],
    "name in pieces": [
        part("", "wea", index=0, id="a"),
        part(OSLO, "ther", index=0),
        first(ROME, index=1),
    ],
    "objects": [first(json.loads(OSLO), index=0), first(json.loads(ROME), index=1)],
    "function_call": [
        piece(function_call={"name": "weather", "arguments": a}) for a in (OSLO, ROME)
    ],
    "text inside": [
        first(OSLO[:11], index=0),
        piece(content="Hm"),
        part(OSLO[11:], index=0),
        first(ROME, index=1),
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_two_calls(to_openai, upstream, shape):
    upstream.will(*[openai_stream(*SHAPES[shape], piece("stop"))] * 3)
    with to_openai.client.chat.completions.stream(model="large", messages=HI) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (streamed.choices, to_openai.chat().choices):
        calls = choice.message.tool_calls
        assert [(c.function.name, c.function.arguments) for c in calls] == [
            ("weather", OSLO),
            ("weather", ROME),
        ]
        assert (len({call.id for call in calls}), choice.finish_reason) == (2, "tool_calls")
    sdk = anthropic.Anthropic(base_url=to_openai.url, api_key="none").messages
    with sdk.stream(model="large", messages=HI, max_tokens=9) as stream:
        blocks = stream.get_final_message().content
    assert [b.input["city"] for b in blocks if b.type == "tool_use"] == ["Oslo", "Rome"]
    assert [b.text for b in blocks if b.type == "text"] == ["Hm"] * (shape == "text inside")


@pytest.mark.parametrize("engine", ["openai", "anthropic"])
def test_arguments_are_passed_on_before_the_call_ends(request, upstream, engine):
    go_on = threading.Event()
    if engine == "openai":
        upstream.will(openai_stream(first(OSLO[:11]), go_on, part(OSLO[11:]), piece("stop")))
    else:
        start, head, *rest = use(0, OSLO[:11], OSLO[11:])
        upstream.will(anthropic_stream(start, head, go_on, *rest, stop_reason="tool_use"))
    stream = request.getfixturevalue(f"to_{engine}").chat(temperature=None, stream=True)
    assert next(stream).choices[0].delta.role == "assistant"
    [call] = next(stream).choices[0].delta.tool_calls
    go_on.set()
    assert (call.function.name, call.function.arguments) == ("weather", OSLO[:11])
    assert list(stream)[-1].choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '"Oslo"', '{"Oslo": NaN}'])
def test_malformed_call_is_content(to_openai, upstream, arguments):
    upstream.will(openai_stream(first(arguments), piece("tool_calls")))
    [choice] = to_openai.chat().choices
    assert choice.message.content == f'{{"name": "weather", "arguments": {arguments}}}'
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


@pytest.mark.parametrize(("reason", "made"), [("tool_use", ["{}", "{}"]), ("max_tokens", ["{}"])])
def test_call_without_arguments_is_whole_unless_it_was_cut_off(
    to_anthropic, upstream, reason, made
):
    upstream.will(anthropic_stream(*use(0), *use(1), stop_reason=reason))
    calls = to_anthropic.chat(temperature=None).choices[0].message.tool_calls
    assert [call.function.arguments for call in calls] == made


def test_more_arguments_for_a_call_that_has_gone_out_are_an_error(to_openai, upstream):
    pieces = (first("{}", index=0), first(ROME, index=1), part(OSLO, index=0))
    upstream.will(openai_stream(*pieces, piece("stop")))
    assert refusal(to_openai.post_chat()) == (502, "upstream_error", None)


def test_half_a_surrogate_pair_is_replaced(to_openai, upstream):
    events = (json.dumps(piece(content="a\ud83e")), first(r'{"city": "\ud83e"}'), piece("stop"))
    upstream.will(openai_stream(*events))
    text, call = to_openai.http.post("/v1/messages", json={"messages": HI}).json()["content"]
    assert (text["text"], call["input"]) == ("a\ufffd", {"city": "\ufffd"})
