"""What a model is shown of a Messages request. An upstream sees that as a chat."""

import pytest

HI = {"role": "user", "content": "Hi"}


def text(words):
    return {"type": "text", "text": words}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def search_for(name):
    call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": name}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    return [HI, {"role": "assistant", "content": [call]}, user(result)]


@pytest.fixture
def send(to_vllm, upstream):
    return lambda *messages, **fields: to_vllm.http.post(
        "/v1/messages", json={"messages": messages, **fields}
    )


def shown(upstream):
    return [(message["role"], message["content"]) for message in upstream.body["messages"]]


def offered(upstream):
    return [each["function"]["name"] for each in upstream.body["tools"]]


def test_system_turn_stays_in_its_place_and_the_billing_block_goes(send, upstream):
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")]
    send(HI, {"role": "system", "content": [text("It is late.")]}, system=system)
    assert shown(upstream) == [("system", "Be brief."), ("user", "Hi"), ("system", "It is late.")]


def test_system_turn_can_end_at_the_next_user_message(send, upstream):
    note = {"role": "system", "content": "Once.", "clear_at": "next_user_message"}
    send(HI, note, {"role": "assistant", "content": "Yes?"}, HI, note)
    assert [role for role, _ in shown(upstream)] == ["user", "assistant", "user", "system"]


DEFERRED = [tool("lamp", defer_loading=True), tool("search"), tool("fan", defer_loading=True)]


def test_deferred_tool_is_shown_once_it_is_found_and_then_last(send, upstream):
    send(HI, tools=DEFERRED)
    assert offered(upstream) == ["search"]
    send(*search_for("lamp"), tools=DEFERRED)
    assert offered(upstream) == ["search", "lamp"]
    assert shown(upstream)[-1] == ("tool", "The tool lamp can now be called.")


def test_deferred_tool_can_be_forced(send, upstream):
    send(HI, tools=DEFERRED, tool_choice={"type": "tool", "name": "fan"})
    assert offered(upstream) == ["search", "fan"]


def test_hosted_search_is_named_and_every_tool_is_shown(send, upstream):
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    response = send(HI, tools=[*DEFERRED, hosted])
    assert offered(upstream) == ["lamp", "search", "fan"]
    assert "tools[3].type" in response.headers["x-endturn-ignored"]


def test_reference_to_no_tool_is_refused(send):
    error = send(*search_for("oven"), tools=DEFERRED).json()["error"]
    assert error["details"]["param"] == "messages[2].content[0].content[0].tool_name"


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (
            {"type": "document", "title": "Tides", "source": {"type": "text", "data": "High."}},
            "<document>\nTitle: Tides\nHigh.\n</document>",
        ),
        (
            {"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}},
            "<document>\nA\nB\n</document>",
        ),
        (
            {"type": "search_result", "title": "Tides", "source": "wiki", "content": [text("A")]},
            "<search_result>\nTitle: Tides\nSource: wiki\nA\n</search_result>",
        ),
    ],
)
def test_quoted_text_reaches_the_model(send, upstream, block, expected):
    response = send(user(block | {"citations": {"enabled": True}}, text("When?")))
    assert shown(upstream) == [("user", f"{expected}\nWhen?")]
    assert response.headers["x-endturn-ignored"] == "messages[0].content[0].citations"


def test_users_pdf_is_refused(send):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}
    error = send(user({"type": "document", "source": source})).json()["error"]
    assert error["details"]["param"] == "messages[0].content[0]"


def test_pdf_in_a_tool_result_does_not_block_the_conversation(send, upstream):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
    *start, _ = search_for("lamp")
    response = send(*start, user({"type": "tool_result", "tool_use_id": "a", "content": [pdf]}))
    assert response.headers["x-endturn-ignored"] == "messages[2].content[0].content[0]"
    assert "left out" in shown(upstream)[-1][1]


def test_summary_stands_for_the_turns_before_it(send, upstream):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}]}
    send(user(text("Old.")), summary, HI, system="Be brief.")
    assert shown(upstream) == [("system", "Be brief."), ("user", "We met."), ("user", "Hi")]
