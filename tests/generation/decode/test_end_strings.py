"""A turn ends where the template ends it, even if the template does that with plain text."""

import json

import pytest

from tests.support.models import SMOL
from tests.support.scripted import COMMAND, say
from tests.support.server import Server, endturn

TEMPLATE = (
    "{% for m in messages %}### {{ 'Human' if m.role == 'user' else 'Assistant' }}: "
    "{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}### Assistant:{% endif %}"
)
ANSWER = "Paris.\n### History\nIt is old."
RUN_ON = f"{ANSWER}\n### Human: And Spain?"
CHAT = {"messages": [{"role": "user", "content": say(RUN_ON)}], "max_tokens": 60}


@pytest.fixture(scope="module")
def plain():
    with Server(SMOL, "--chat-template", TEMPLATE, command=COMMAND) as server:
        yield server


@pytest.mark.parametrize("fields", [{}, {"include_stop_str_in_output": True, "stop": "Rome"}])
def test_chat_ends_where_the_next_turn_would_begin(plain, fields):
    [choice] = plain.chat(say(RUN_ON), max_tokens=60, **fields).choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert choice.stop_reason is None
    chunks = plain.chat(say(RUN_ON), max_tokens=60, stream=True, **fields)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER


def test_messages_call_it_the_end_of_the_turn(plain):
    reply = plain.http.post("/v1/messages", json=CHAT).json()
    assert (reply["content"][0]["text"], reply["stop_reason"]) == (ANSWER, "end_turn")


def test_completion_and_chat_without_end_tokens_go_on(plain):
    assert plain.complete(say(RUN_ON), max_tokens=60).choices[0].text == RUN_ON
    reply = plain.chat(say(RUN_ON), max_tokens=60, ignore_eos=True, stop_token_ids=[0])
    assert reply.choices[0].message.content == RUN_ON


def test_explain_shows_the_string_unless_a_grammar_ends_the_answer(plain):
    def shown(**fields):
        reply = plain.http.post("/v1/chat/completions/explain", json=CHAT | fields)
        return reply.json()["stop_strings"]

    assert shown() == ["\n### Human:"]
    assert shown(structured_outputs={"choice": [RUN_ON]}) == []


@pytest.mark.slow
def test_inspect_shows_the_string():
    report = endturn("inspect", SMOL, "--chat-template", TEMPLATE, "--json")
    assert json.loads(report.stdout)["stop_strings"] == ["\n### Human:"]
