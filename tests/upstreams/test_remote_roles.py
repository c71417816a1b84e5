"""A role besides OpenAI's five goes to an upstream that may know it."""

from tests.support.server import refusal


def chat(role):
    return [{"role": "user", "content": "Hi"}, {"role": role, "content": "3 m"}]


def test_an_openai_style_upstream_gets_the_role_unless_it_is_a_typo(to_openai, upstream):
    assert to_openai.post_chat(messages=chat("observation")).status_code == 200
    assert upstream.body["messages"] == chat("observation")
    reply = to_openai.post_chat(messages=chat("assistent"))
    assert refusal(reply) == (400, "unknown_parameter", "messages[1].role")


def test_the_anthropic_engine_refuses_the_role(to_anthropic, upstream):
    reply = to_anthropic.post_chat(messages=chat("observation"))
    assert refusal(reply) == (400, "unknown_parameter", "messages[1].role")
    assert not upstream.received
