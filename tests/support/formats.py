"""Chat templates, and the formats that should be found in them."""

import json
from importlib.resources import files
from types import SimpleNamespace

from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.detect import detect_format
from tests.support.shared import SHARED

CHATML_TOOLS = (files("endturn.model") / "templates/chatml-tools.jinja").read_text()
# Tools, reasoning, and whether past calls are shown. Every other case has none of them.
EXPECTED = {
    "command-r7b": ("command", "command", True),
    "deepseek-r1": (None, "think", True),
    "deepseek-v3": (None, None, True),
    "gemma4": ("gemma4", "gemma4", True),
    "glm4.5": ("glm", "think", True),
    "gpt-oss": ("harmony", "harmony", True),
    "gpt-oss-launch": ("harmony", "harmony", True),
    "granite3.3": ("granite", "think", False),
    "hermes2-pro-llama3": ("hermes", None, True),
    "kimi-k2": ("kimi_k2", None, True),
    "llama3.1": ("llama", None, True),
    "llama4": ("derived", None, True),
    "mistral-nemo": ("mistral_list", None, True),
    "qwen2.5-base": ("hermes", None, True),
    "qwen2.5-instruct": ("hermes", None, True),
    "qwen3": ("hermes", "think", True),
}


def shared_template(case, preamble=""):
    folder = SHARED / "stop-tokens" / case
    if not (folder / "chat_template.jinja").exists():
        return None
    facts = json.loads((folder / "case.json").read_bytes())
    tokens = {key: facts[key] or "" for key in ("bos_token", "eos_token")}
    return ChatTemplate(preamble + (folder / "chat_template.jinja").read_text(), tokens)


def detect(template, response_template=None, end_tokens=(), added=(), **overrides):
    if isinstance(template, str):
        template = ChatTemplate(template, {})
    tokenizer = SimpleNamespace(response_template=response_template, get_added_vocab=lambda: added)
    return detect_format(template, tokenizer, end_tokens, **overrides)


def writing_calls_as(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )


UNKNOWN_CALLS = writing_calls_as("@{{ f.name }} {{ f.arguments.values() | join(' and ') }}")


def response_template(open, close):
    calls = {"open": open, "close": close, "content": "json", "repeats": True}
    thinking = {"open": "<hm>", "close": "</hm>"}
    return {"start_anchor": "<assistant>", "fields": {"tool_calls": calls, "thinking": thinking}}
