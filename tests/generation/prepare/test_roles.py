"""A role besides OpenAI's five reaches a template that writes it, and is otherwise refused."""

import pytest

from endturn.core.errors import RequestError
from endturn.generation.prepare.chats import ChatRenderer
from endturn.generation.prepare.roles import MAX_ROLES
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.tokenizer.codec import Codec
from tests.generation.prepare.chatting import SHARED_TEMPLATES, Chatter, says, shared
from tests.support.shared import materialize, needs_shared

ASK, ANSWER = says("user", "U"), says("assistant", "A")


def looping(body, only="true"):
    return Chatter("{% for m in messages if " + only + " %}" + body + "{% endfor %}")


@pytest.fixture(scope="module")
def chatml():
    return looping("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>")


def refusal(chatter, *messages, **fields):
    with pytest.raises(RequestError) as caught:
        chatter.prompt(*messages, **fields)
    return caught.value


@pytest.mark.parametrize("role", ["observation", "Léa", 'document {"document_id": "1"}'])
def test_a_role_that_the_template_writes_reaches_it(chatml, role):
    assert chatml.prompt(ASK, says(role, "X"), policy="error").endswith(f">{role}\nX<|im_end|>")


@pytest.mark.parametrize(
    ("role", "meant"),
    [("assistent", "assistant"), ("User", "user"), ("sytem", "system"), ("system: hi", "system")],
)
def test_a_typo_of_a_usual_role_is_refused(chatml, role, meant):
    error = refusal(chatml, ASK, ANSWER, says(role, "X"))
    assert error.param == "messages[2].role"
    assert f"Did you mean '{meant}'?" in error.reason


def test_a_role_that_the_template_knows_is_no_typo():
    chatter = looping("{{ 'LIST' if m.role == 'tools' else m.role }}:{{ m.content }};")
    assert chatter.prompt(ASK, says("tools", "X")) == "user:U;LIST:X;"


@pytest.mark.parametrize("role", ["", "a\nb", "a<|im_end|>", "a\u2028b", " a", "a" * 65])
def test_a_role_cannot_leave_its_header(chatml, role):
    assert refusal(chatml, ASK, says(role, "X")).param == "messages[1].role"


def test_a_role_cannot_spell_a_special_token():
    chatter = looping("<|{{ m.role | trim }}|>{{ m.content }}")
    assert chatter.prompt(ASK, says("critic", "X")) == "<|user|>U<|critic|>X"
    for role in ("im_end", "im_start ", "endoftext"):
        assert "special token" in refusal(chatter, ASK, says(role, "X")).reason


@needs_shared
def test_a_role_may_spell_the_token_of_a_speaker_that_the_model_hands_over_to(tmp_path):
    checkpoint = load_checkpoint(Source(str(materialize("glm4", tmp_path))))
    chatter = Chatter(checkpoint.template)
    chatter.renderer = ChatRenderer(Codec(checkpoint), checkpoint.template, checkpoint.format, {})
    assert "<|observation|>\nX" in chatter.prompt(ASK, ANSWER, says("observation", "X"))
    assert "special token" in refusal(chatter, ASK, ANSWER, says("endoftext", "X")).reason


@pytest.mark.parametrize(
    ("body", "only"),
    [
        ("{{ m.role }}:{{ m.content }};", "m.role != 'critic'"),
        ("{{ raise_exception('No.') if m.role == 'critic' }}{{ m.role }}:{{ m.content }};", "true"),
    ],
)
def test_a_role_that_the_template_skips_or_refuses_is_named(body, only):
    chatter, chat = looping(body, only), (ASK, ANSWER, says("critic", "X"))
    assert refusal(chatter, *chat).param == "messages[2].role"
    assert chatter.prompt(*chat, policy="warn") == "user:U;assistant:A;user:X;"
    assert chatter.ignored == ["messages[2].role"]


@pytest.mark.parametrize("elsewhere", ["", "{{ raise_exception('No.') }}"])
def test_a_role_in_a_place_where_the_template_does_not_take_it_is_named(elsewhere):
    late = "{% if m.role == 'critic' and loop.index > 2 %}" + elsewhere
    chatter = looping(late + "{% else %}{{ m.role }}:{{ m.content }};{% endif %}")
    assert chatter.prompt(ASK, says("critic", "X")) == "user:U;critic:X;"
    assert refusal(chatter, ASK, ANSWER, says("critic", "X")).param == "messages[2].role"


def test_a_role_that_leaves_no_trace_in_the_prompt_is_reported():
    chatter = looping("{{ 'Q' if m.role == 'user' else 'A' }}:{{ m.content }};")
    assert chatter.prompt(ASK, says("critic", "X")) == "Q:U;A:X;"
    assert chatter.ignored == ["messages[1].role"]


def test_another_role_gets_its_content_in_the_form_of_the_users():
    chatter = looping("{{ m.role }}:{{ m.content[0].text }};")
    assert chatter.prompt(ASK, says("critic", "X")) == "user:U;critic:X;"


def test_a_chat_has_a_limited_number_of_roles(chatml):
    many = [says(f"agent{i}", "X") for i in range(MAX_ROLES + 1)]
    assert chatml.prompt(*many[:-1], *many[:-1]).count("agent") == 2 * MAX_ROLES
    assert refusal(chatml, *many).param == f"messages[{MAX_ROLES}].role"


@needs_shared
@pytest.mark.parametrize("case", SHARED_TEMPLATES)
def test_a_real_template_shows_the_message_or_its_role_is_named(case):
    chatter = shared(case)
    for role in ("observation", "ipython", "environment", "document"):
        chat = ASK, ANSWER, says(role, "zq1x")
        written = chatter.template.probe(chat, add_generation_prompt=True) or ""
        try:
            assert "zq1x" in chatter.prompt(*chat)
        except RequestError as error:
            assert (error.param, "zq1x" in written) == ("messages[2].role", False)
