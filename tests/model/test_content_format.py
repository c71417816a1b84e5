"""--chat-template-content-format."""

import pytest

from endturn.core.errors import SetupError
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from tests.support.models import SMOL

EITHER = (
    "{% for m in messages %}"
    "{{ m.content if m.content is string else '(' + m.content[0].text + ')' }}"
    "{% endfor %}"
)


def template(source, content_format):
    options = ModelOptions(SMOL, chat_template=source, chat_template_content_format=content_format)
    return open_checkpoint(options).template


@pytest.mark.parametrize(("form", "text"), [("auto", "ab"), ("string", "ab"), ("openai", "(a)b")])
def test_template_gets_the_form_that_is_asked_for(form, text):
    messages = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b"}]
    assert template(EITHER, form).render(messages) == text


@pytest.mark.parametrize(
    ("form", "source"),
    [("string", "{{ messages[0].content[0].text }}"), ("openai", "{{ messages[0].content }}")],
)
def test_form_that_would_garble_every_message_stops_the_start(form, source):
    with pytest.raises(SetupError, match=f"--chat-template-content-format {form}"):
        template(source, form)
