"""Render chats through a template, as a server does, with no server to start for each."""

import functools
import json

from endturn.core.objections import Objections
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.validation import validate
from endturn.engines.media import MediaSupport
from endturn.generation.prepare.chats import ChatRenderer
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.output import OutputFormat
from endturn.model.tokenizer.codec import Codec
from tests.support.models import SMOL
from tests.support.shared import SHARED

SHARED_TEMPLATES = sorted(
    str(file.parent.relative_to(SHARED)) for file in SHARED.glob("*/*/chat_template.jinja")
)


@functools.cache
def _codec():
    return Codec(open_checkpoint(ModelOptions(SMOL)))


class Chatter:
    def __init__(self, source, tokens=None, format=None, **media):
        self.template = ChatTemplate(source, tokens or {}) if isinstance(source, str) else source
        format = format or OutputFormat()
        self.renderer = ChatRenderer(_codec(), self.template, format, {}, MediaSupport(**media))

    def prompt(self, *messages, policy="auto", **fields):
        """Render a chat. Afterwards `ignored` has the ignored fields and `rules` the rules used."""
        objections = Objections(policy)
        chat = validate(ChatBody, {"messages": list(messages), **fields}, objections).to_chat(
            objections
        )
        text = self.renderer.render(chat, objections)
        self.ignored, self._chat = objections.ignored, chat
        return text

    def as_read(self, *messages, **fields):
        """Return the text of the tokens that the model gets."""
        return _codec().decode(_codec().encode(self.prompt(*messages, **fields)))

    @property
    def rules(self):
        return {rule.label for rule, _ in self.renderer.adaptations(self._chat)}


@functools.cache
def shared(case):
    facts = json.loads((SHARED / case / "case.json").read_bytes())
    tokens = {key: facts[key] or "" for key in ("bos_token", "eos_token")}
    chatter = Chatter((SHARED / case / "chat_template.jinja").read_text(), tokens)
    chatter.facts = facts
    return chatter


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*ids, text=None, name="f", arguments='{"a": 1}', **fields):
    function = {"name": name, "arguments": arguments}
    made = [{"id": each, "type": "function", "function": function} for each in ids]
    return says("assistant", text, tool_calls=made, **fields)


def result(call_id, content):
    return says("tool", content, tool_call_id=call_id)


def tool(name="f", **properties):
    parameters = {"type": "object", "properties": properties} if properties else {"type": "object"}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}
