"""Checkpoints and templates that reason."""

from tests.support import models
from tests.support.server import ROOT

SWITCH = {
    "type": "function",
    "function": {
        "name": "switch",
        "parameters": {
            "type": "object",
            "properties": {"state": {"enum": ["on", "off"]}},
            "required": ["state"],
        },
    },
}


TEMPLATE = (ROOT / "server/endturn/model/templates/chatml-tools.jinja").read_text() + (
    "{%- if add_generation_prompt %}"
    "{{- '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
    "{%- endif %}"
)


def write_thinker(folder):
    """Two spare tokens become the markers, as they are in models that think."""
    models.write_tiny(folder)
    for path in folder.glob("*token*.json"):
        text = path.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        path.write_text(text)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
