import pytest

from tests.support import models
from tests.support.scripted import COMMAND
from tests.support.server import ROOT, Server


@pytest.fixture(scope="session")
def agent_server():
    names = ("--served-model-name", "claude-*", "smol", "gpt-5.*")
    with Server(models.SMOL, "--chat-template", "chatml-tools", *names) as s:
        s.model = "smol"
        yield s


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server with Hermes' tool format, whose prompt opens the reasoning unless that is off."""
    template = (ROOT / "server/endturn/model/templates/chatml-tools.jinja").read_text() + (
        "{%- if reasoning_effort %}{{- 'Effort: ' ~ reasoning_effort ~ '\\n' }}{% endif %}"
        "{%- if add_generation_prompt %}"
        "{{- '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
        "{%- endif %}"
    )
    folder = models.copy_smol(tmp_path_factory.mktemp("scripted"), weights=False)
    models.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with Server(folder, command=COMMAND) as server:
        yield server
