"""The stop set, on real chat templates."""

import json

import pytest

from endturn.model.chat.template import ChatTemplate
from endturn.model.checkpoint import load_checkpoint
from endturn.model.end_tokens import find_end_strings, find_turn_ends
from endturn.model.files import Source
from tests.generation.prepare.chatting import SHARED_TEMPLATES, shared
from tests.support.models import SMOL, copy_smol, edit_json
from tests.support.shared import SHARED, STOP_CASES, materialize, needs_shared

# Its template writes the token that hands over to a tool only under a variable of its own.
BEYOND_THE_RULE = {"llama3.1": {"<|eom_id|>"}}


@needs_shared
@pytest.mark.parametrize("case", STOP_CASES)
def test_real_template_stops_on_the_right_tokens(case, tmp_path):
    labels = json.loads((SHARED / "stop-tokens" / case / "case.json").read_bytes())
    for stale in (False, True):
        if folder := materialize(case, tmp_path / str(stale), stale):
            checkpoint = load_checkpoint(Source(str(folder)))
            assert bool(checkpoint.end_strings) == (case == "amberchat")
            found = {token.text for token in checkpoint.end_tokens}
            missed = BEYOND_THE_RULE.get(case, set()) if stale else set()
            assert set(labels["must_stop"]) - found == missed
            assert set(labels["must_not_stop"]) & found == set()


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("<a>{{ m.role }}{{ m.content }}<b>\n", ["<b>"]),
        ("{{ '<a>' if m.role == 'user' else '<b>' }}{{ m.content }}", ["<a>"]),
        ("{{ m.content }}{{ '<c>' if m.role == 'assistant' }}<b>", ["<b>"]),
        ("{{ m.content }}\n\n<b>", ["<b>"]),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}<b>", ["<b>"]),
        ("{{ m.role }}: {{ m.content }}\n\n", []),
        ("{{ raise_exception('no') }}", []),
    ],
)
def test_rule_knows_no_token_by_name(turn, expected):
    template = ChatTemplate(f"{{% for m in messages %}}{turn}{{% endfor %}}", {})
    assert find_turn_ends(template, ["<a>", "<b>", "<c>", "\n\n"]) == expected


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("### {{ m.role }}: {{ m.content }}\n", ("\n### user:",)),
        ("### {{ m.role }}:\n{{ m.content }}\n\n", ("\n\n### user:", "\n### user:")),
        ("{{ m.role | upper }}: {{ m.content }} ", (" USER:",)),
        ("[Round {{ loop.index }}]\n{{ m.content }}\n", ("\n[Round",)),
        ("{{ m.role }}: {{ m.content }}\n---\n", ("\n---\nuser:",)),
        ("{{ m.role }}\n{{ m.content }}<end>\n", ("<end>",)),
        ("> {{ m.content }}\n\n", ()),
        ("{{ raise_exception('no') }}", ()),
    ],
)
def test_plain_text_that_ends_a_turn_is_found(turn, expected):
    template = ChatTemplate(f"{{% for m in messages %}}{turn}{{% endfor %}}", {})
    assert find_end_strings(template) == expected


@needs_shared
@pytest.mark.slow
def test_only_a_real_template_with_no_end_token_gets_a_stop_string():
    found = {}
    for case in SHARED_TEMPLATES:
        chatter = shared(case)
        if not find_turn_ends(chatter.template, chatter.facts["tokens"]):
            found[case] = find_end_strings(chatter.template)[-1:]
    assert found == {"stop-tokens/amberchat": ("\n###Human:",)}


def test_ids_come_from_every_config_unless_the_model_cannot_produce_them(tmp_path):
    folder = copy_smol(tmp_path, weights=False)
    edit_json(folder / "generation_config.json", eos_token_id=[3, 10**6, -1])
    edit_json(folder / "config.json", eos_token_id=None, text_config={"eos_token_id": 4})
    found = {token.id: token.sources for token in load_checkpoint(Source(str(folder))).end_tokens}
    assert found == {2: ("tokenizer", "chat_template"), 3: ("generation_config",), 4: ("config",)}


def test_hub_checkpoint_is_read_without_its_weights(tmp_path):
    checkpoint = load_checkpoint(Source(SMOL, cache_dir=str(tmp_path)))
    assert (checkpoint.context_length, list(tmp_path.rglob("*.safetensors"))) == (8192, [])
