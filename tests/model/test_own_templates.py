"""Stop tokens, formats and adaptations are derived from a template that no table knows.

Each template in templates/ is of one common kind, with markers that no real model uses.
"""

import json
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from endturn.core.conversation import Chat, Message, PastCall, Tool
from endturn.core.objections import Objections
from endturn.generation.decode.parsing import ReplyParser
from endturn.generation.prepare.chats import ChatRenderer
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.tokenizer.codec import Codec

TEMPLATES = {path.stem: path for path in (Path(__file__).parent / "templates").glob("*.jinja")}
STOP_TOKENS = {
    "alternating-roles": {"<|stop|>"},
    "bare-json": {"<|over|>"},
    "channels": {"<|finish|>", "<|handoff|>"},
    "name-then-arguments": {"<|rest|>", "<|wait|>"},
    "opened-reasoning": {"<|yield|>"},
    "python-calls": {"<|next|>"},
    "tagged-json": {"<|shut|>"},
    "xml-parameters": {"<|done|>"},
}

PROPERTIES = {"code": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [Tool(name, "", {"type": "object", "properties": PROPERTIES}) for name in ("book", "wake")]
BOOK, WAKE = ("book", {"code": "007", "days": 3}), ("wake", {})
HELLO = [Message("user", "Hello")]
TALK = [
    Message("system", "Be brief."),
    Message("developer", "Be kind."),
    Message("user", "Hello"),
    Message("assistant", "Hi"),
    Message("system", "It is late."),
    Message("user", "Good night"),
]
WORK = [
    Message("user", "Plan it"),
    Message("assistant", "On it.", tool_calls=(PastCall("c1", *BOOK), PastCall("c2", *WAKE))),
    Message("tool", "Booked.", tool_call_id="c1"),
    Message("tool", "Alarm set.", tool_call_id="c2"),
]


def write_checkpoint(folder, template):
    """Write a checkpoint with no weights, whose configs name no end token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(re.findall(r"<\|\w+\|>", template))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"vocab_size": tokenizer.get_vocab_size()}))
    return folder


class Model:
    def __init__(self, folder):
        self.checkpoint = checkpoint = load_checkpoint(Source(str(folder)))
        self.chats = ChatRenderer(Codec(checkpoint), checkpoint.template, checkpoint.format, {})

    def prompt(self, chat):
        return self.chats.render(chat, Objections("error"))

    def read(self, chat, reply):
        """Return the reasoning, answer and calls of a reply that arrives a character at a time."""
        parser = ReplyParser(self.checkpoint.format, self.prompt(chat), chat.tools)
        parts = [*map(parser.feed, reply), parser.finish(cut_off=False)]
        calls = []
        for kind, text, *_ in (event for part in parts for event in part.events):
            assert kind != "abandon"
            if kind == "begin":
                calls.append([text, ""])
            else:
                calls[-1][1] += text
        reasoning, answer = "".join(p.reasoning for p in parts), "".join(p.content for p in parts)
        return reasoning, answer, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return {
        name: Model(write_checkpoint(tmp_path_factory.mktemp(name), path.read_text()))
        for name, path in TEMPLATES.items()
    }


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_the_template_alone_gives_the_stop_tokens(opened, name):
    assert {token.text for token in opened[name].checkpoint.end_tokens} == STOP_TOKENS[name]


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        (
            "tagged-json",
            'On it.<request>{"name": "book", "arguments": {"code": "007", "days": 3}}</request>'
            '<request>{"name": "wake", "arguments": {}}</request>',
            ("", "On it.", [BOOK, WAKE]),
        ),
        ("bare-json", '{"use": "book", "with": {"code": "007", "days": 3}}', ("", "", [BOOK])),
        ("bare-json", '{"use": "a towel"}', ("", '{"use": "a towel"}', [])),
        (
            "xml-parameters",
            '<job tool="book">\n<field key="code">007</field>\n<field key="days">3</field>\n</job>'
            '<job tool="wake">\n</job>',
            ("", "", [BOOK, WAKE]),
        ),
        ("python-calls", "<|code|>[book(code='007', days=3), wake()]", ("", "", [BOOK, WAKE])),
        (
            "name-then-arguments",
            '<|run|>book<|input|>{"code": "007", "days": 3}<|run|>wake<|input|>{}',
            ("", "", [BOOK, WAKE]),
        ),
        (
            "channels",
            "<|lane|>notes<|body|>Hm.<|pause|><|head|>assistant"
            '<|lane|>tool:book<|body|>{"code": "007", "days": 3}',
            ("Hm.", "", [BOOK]),
        ),
    ],
)
def test_calls_are_read_in_the_derived_format(opened, name, reply, expected):
    assert opened[name].checkpoint.format.tools.name == "derived"
    assert opened[name].read(Chat(HELLO, TOOLS), reply) == expected


@pytest.mark.parametrize("name", ["alternating-roles", "opened-reasoning"])
def test_a_template_without_tools_gets_no_call_format(opened, name):
    format = opened[name].checkpoint.format
    assert (format.tools, "would drop the tools" in format.tools_refusal) == (None, True)


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_reasoning_markers_are_found_only_where_there_are_some(opened, name):
    found = opened[name].checkpoint.format.reasoning
    assert (found and (found.open.strip(), found.close)) == {
        "channels": ("<|lane|>notes<|body|>", "<|pause|>"),
        "opened-reasoning": ("<ponder>", "</ponder>"),
    }.get(name)


def test_a_reply_starts_in_the_reasoning_that_the_prompt_opened(opened):
    model = opened["opened-reasoning"]
    assert model.read(Chat(HELLO), "Hm.\n</ponder>\nHi") == ("Hm.", "Hi", [])
    assert model.read(Chat(HELLO, enable_thinking=False), "Hi") == ("", "Hi", [])


def test_past_reasoning_goes_in_the_field_that_the_template_reads(opened):
    chat = Chat([*HELLO, Message("assistant", "Hi", reasoning="Hm."), *HELLO])
    assert "<ponder>\nHm.\n</ponder>\nHi" in opened["opened-reasoning"].prompt(chat)


def test_the_headers_of_channels_stay_out_of_the_reply(opened):
    reply = "<|lane|>notes<|body|>Hm.<|pause|><|head|>assistant<|lane|>reply<|body|>Hi"
    assert opened["channels"].read(Chat(HELLO), reply) == ("Hm.", "Hi", [])


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("alternating-roles", "system_as_user late_system_as_user merge_users"),
        ("bare-json", "split_calls"),
        ("channels", "split_calls text_apart"),
        ("name-then-arguments", "short_ids arguments_as_text"),
        ("opened-reasoning", ""),
        ("python-calls", "late_system_as_user"),
        ("tagged-json", ""),
        ("xml-parameters", "text_apart"),
    ],
)
def test_a_conversation_is_adapted_so_that_all_of_it_arrives_in_order(opened, name, rules):
    model = opened[name]
    has_tools = model.checkpoint.format.tools is not None
    chat = Chat([*TALK, *WORK], TOOLS) if has_tools else Chat(TALK)
    assert re.search(".*".join(m.content for m in chat.messages), model.prompt(chat), re.DOTALL)
    used = {rule.label for rule, _ in model.chats.adaptations(chat)}
    assert used == {"developer_as_system", *rules.split()}  # No template names that role.


def test_system_messages_join_the_users_where_roles_must_alternate(opened):
    assert opened["alternating-roles"].prompt(Chat(TALK)) == (
        "<|ask|>Be brief.\n\nBe kind.\n\nHello<|stop|><|tell|>Hi<|stop|>"
        "<|ask|>It is late.\n\nGood night<|stop|><|tell|>"
    )
