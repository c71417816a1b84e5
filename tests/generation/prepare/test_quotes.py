"""A past answer that quotes a marker reaches the prompt whole, and real reasoning is pruned."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from endturn.core.conversation import Chat, Message, PastCall
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.generation.prepare.chats import ChatRenderer
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.tokenizer.codec import Codec
from tests.generation.prepare.chatting import Chatter, says
from tests.support.models import copy_smol
from tests.support.parsing import named

ASK = says("user", "U")
PRUNE = "m.content.split('</think>')[-1]"


def template(answer):
    return (
        "{% for m in messages %}<{{ m.role }}>{{ m.reasoning }}"
        "{{ " + answer + " if m.role == 'assistant' else m.content }}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
    )


def shown(chatter, answer, **fields):
    prompt = chatter.as_read(ASK, says("assistant", answer, **fields), ASK, policy="error")
    return prompt.removeprefix("<user>U<assistant>").removesuffix("<user>U")


@pytest.fixture(scope="module")
def pruning():
    return Chatter(template(PRUNE), format=named(reasoning="think"))


@pytest.mark.parametrize(
    "answer",
    [
        "Look for `</think>`, and keep what follows.",
        "It ends at </think> and the answer follows.",
        'It ends at "</think>".',
        "It has the form <think>...</think>answer.",
        "The tag is:\n</think>\nThat is all.",
        "Like this\n```\nHm.\n</think>\n```",
        "Call `split(x+</think>+y)` on it.",
        "</think> ends it, and </think> again.",
        "标签是</think>。",
    ],
)
def test_an_answer_that_quotes_the_marker_arrives_whole(pruning, answer):
    assert shown(pruning, answer) == answer


@pytest.mark.parametrize(
    "reasoning",
    [
        "<think>Hm.</think>",
        "\n<think> hm </think>",
        "<think>The log has `</think>` in it.\n</think>",
        "Hm.\n</think>",
        "Hm</think>",
        "</think>",
    ],
)
@pytest.mark.parametrize("answer", ["Yes.", "It ends with\n</think>\nalways."])
def test_reasoning_that_a_client_sends_as_content_is_still_pruned(pruning, reasoning, answer):
    assert shown(pruning, reasoning + answer) == answer


@given(st.lists(st.sampled_from(["<think>", "</think>", "`", "```\n", "\n", " ", "a.", "<", ":"])))
def test_an_answer_whose_reasoning_is_known_arrives_whole_whatever_it_holds(pruning, pieces):
    answer = "So" + "".join(pieces)
    assert shown(pruning, f"<think>Hm.</think>{answer}") == answer
    assert shown(pruning, answer, reasoning="Hm.") == f"Hm.{answer}"


@pytest.mark.parametrize(
    ("cut", "quote"),
    [
        ("m.content.split('[FINAL ANSWER]')[-1]", "[FINAL ANSWER]"),
        ("m.content.rpartition('Final answer:')[2]", "Final answer:"),
        ("m.content.split('<sep>')[0]", "<sep>"),
        ("m.content | replace('/draft', '')", "/draft"),
        ("(m.content.split('</a>')[-1] if '<a>' in m.content else m.content)", "<a> and </a>"),
    ],
)
def test_any_text_that_a_template_cuts_at_or_strips_may_be_quoted(cut, quote):
    answer = f"Write {quote} there."
    assert shown(Chatter(template(cut)), answer) == answer


def test_an_answer_that_is_cut_at_a_marker_that_no_probe_found_is_named():
    chatter = Chatter(template("m.content.split('<' ~ 'x' ~ '>')[-1]"))
    with pytest.raises(RequestError) as caught:
        shown(chatter, "Write <x> there.")
    assert caught.value.param == "messages[1]"


@pytest.fixture(scope="module", params=[PRUNE, "m.content"], ids=["pruning", "keeping"])
def closing_tokens(request, tmp_path_factory):
    """Counts the prompt's `</think>` tokens, with a tokenizer that has one."""
    folder = copy_smol(tmp_path_factory.mktemp("thinker"), weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    del settings["added_tokens_decoder"]
    source = template(f"(m.content if loop.last else {request.param})") + "{# <think></think> #}"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": source}))
    checkpoint = load_checkpoint(Source(str(folder)))
    codec = Codec(checkpoint)
    renderer = ChatRenderer(codec, checkpoint.template, checkpoint.format, {})

    def count(*messages, **fields):
        ids = codec.encode(renderer.render(Chat(messages, **fields), Objections("error")))
        return ids.count(tokenizer.token_to_id("</think>")), codec.decode(ids).count("</think>")

    return count


def test_a_quoted_marker_reaches_the_model_as_ordinary_tokens(closing_tokens):
    ask, quote = Message("user", "U"), "Use `</think>`."
    calls = (PastCall("a", "f", {"text": quote}), PastCall("b", "f", json.dumps({"text": quote})))
    reply = Message("assistant", quote, reasoning=quote, tool_calls=calls)
    assert closing_tokens(ask, reply, ask) == (0, 4)


def test_a_marker_that_ends_reasoning_stays_the_models_token(closing_tokens):
    ask = Message("user", "U")
    assert closing_tokens(ask, Message("assistant", "<think>Hm.</think>Use `</think>`.")) == (1, 2)
    begun = Message("assistant", "Done. </think>So")
    fields = {"add_generation_prompt": False, "continue_final_message": True}
    assert closing_tokens(ask, begun, **fields) == (1, 1)
