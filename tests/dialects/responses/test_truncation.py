"""`truncation: "auto"`. The scripted server's context has 8,192 tokens."""

import asyncio
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.core.conversation import Chat, Message, PastCall
from endturn.core.objections import Objections
from endturn.dialects.responses.truncation import Truncation
from tests.dialects.responses.asking import NO_THOUGHT, post
from tests.support.scripted import say
from tests.support.server import refusal

HI = say(NO_THOUGHT + "Hi.")
TASK = {"role": "user", "content": f"The task. {HI}"}


def steps(count, text):
    for i in range(count):
        yield {"type": "function_call", "call_id": f"c{i}", "name": f"look_{i}_", "arguments": "{}"}
        yield {"type": "function_call_output", "call_id": f"c{i}", "output": f"saw_{i}_ {text}"}


def explain(server, items):
    body = {"input": items, "instructions": "The rules.", "truncation": "auto"}
    return server.http.post("/v1/responses/explain", json=body).json()


@pytest.mark.parametrize("text", ["word " * 280, "7" * 280], ids=["words", "digits"])
def test_growing_run_keeps_its_task_and_seldom_changes_the_start_of_its_prompt(scripted, text):
    shown = [explain(scripted, [TASK, *steps(count, text)]) for count in range(15, 55)]
    for count, each in enumerate(shown, 15):
        prompt = each["prompt"]
        assert ("The rules." in prompt, "The task." in prompt) == (True, True)
        kept = [i for i in range(count) if f"look_{i}_" in prompt]
        assert kept == [i for i in range(count) if f"saw_{i}_" in prompt]
        assert kept == list(range(kept[0], count))
        assert 1400 < each["prompt_tokens"] <= 8192 - 2048
    assert "look_0_" in shown[0]["prompt"]
    prompts = [each["prompt"].rpartition("<|im_start|>assistant")[0] for each in shown]
    changes = sum(not after.startswith(before) for before, after in itertools.pairwise(prompts))
    assert 1 <= changes <= 5


def test_long_conversation_is_served_counted_and_stored_whole(scripted):
    turns = [{"role": role, "content": "word " * 500} for role in ("user", "assistant")] * 10
    body = {"input": [*turns, TASK], "max_output_tokens": 3000}
    assert refusal(post(scripted, **body))[1] == "context_length_exceeded"
    response = scripted.client.responses.create(**body, truncation="auto")
    assert (response.output_text, response.usage.input_tokens <= 8192 - 3000) == ("Hi.", True)
    counted = scripted.http.post("/v1/responses/input_tokens", json=body | {"truncation": "auto"})
    tokens = {"object": "response.input_tokens", "input_tokens": response.usage.input_tokens}
    assert counted.json() == tokens
    assert len(list(scripted.client.responses.input_items.list(response.id))) == 21


def test_last_message_is_never_cut(scripted):
    items = [TASK, {"role": "user", "content": "word " * 9000}]
    reply = post(scripted, input=items, truncation="auto")
    assert refusal(reply) == (400, "context_length_exceeded", "input")


@given(st.lists(st.tuples(st.sampled_from("uasct"), st.integers(0, 400)), max_size=40))
def test_any_chat_keeps_its_instructions_its_pairs_and_its_end(plan):
    messages, unanswered = [Message("user", "?", "first")], []
    for i, (kind, size) in enumerate(plan):
        role = {"u": "user", "s": "system", "t": "tool"}.get(kind, "assistant")
        message = Message(role, "x" * size, str(i))
        if kind == "c":
            message = message._replace(tool_calls=(PastCall(str(i), "f", "{}"),))
            unanswered.append(str(i))
        if kind != "t":
            messages.append(message)
        elif unanswered:
            messages.append(message._replace(tool_call_id=unanswered.pop(0)))

    async def count(chat):
        return sum(4 + len(message.content) // 4 for message in chat.messages)

    edit = Truncation(100).apply(Chat(messages), count, 500, Objections.silent())
    kept = asyncio.run(edit).chat.messages
    assert kept == [message for message in messages if message in kept]
    assert all(message in kept for message in messages if message.role == "system")
    assert messages[-1] in kept
    assert [message for message in messages if message.role == "user"][-1] in kept
    calls = {call.id for message in kept for call in message.tool_calls}
    results = [message for message in messages if message.role == "tool"]
    assert all((result in kept) == (result.tool_call_id in calls) for result in results)
