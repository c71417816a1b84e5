"""A real model fills in the middle."""

import json

import pytest

from tests.support import models
from tests.support.effects import check_effect, supported
from tests.support.gguf import convert, serve_gguf
from tests.support.server import endturn, refusal

pytestmark = pytest.mark.slow

PREFIX = "def area(width, height):\n    "
SUFFIX = " = width * height\n    return {name}\n"


def middle(server, prompt=PREFIX, name="surface", **fields):
    return server.complete(
        prompt, **{"suffix": SUFFIX.format(name=name), "max_tokens": 40} | fields
    )


@pytest.mark.parametrize("name", ["surface", "size"])
def test_the_middle_defines_what_only_the_suffix_names_and_then_ends(granite, name):
    [choice] = middle(granite, name=name).choices
    assert (choice.text.strip(), choice.finish_reason) == (name, "stop")


def test_the_parameter_is_listed_and_takes_effect(granite):
    assert "suffix" in supported(granite)
    check_effect(granite, "suffix")


def test_streams_logprobs_several_prompts_and_own_markers_give_the_same_middle(granite):
    [choice] = middle(granite, logprobs=0, return_token_ids=True).choices
    assert "".join(choice.logprobs.tokens[:-1]) == choice.text
    assert "".join(c.choices[0].text for c in middle(granite, stream=True)) == choice.text
    assert middle(granite, ["x = ", PREFIX]).choices[1].text == choice.text
    own = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX.format(name='surface')}<|fim_middle|>"
    [same] = middle(granite, own, suffix="", return_token_ids=True).choices
    assert (same.prompt_token_ids, same.text) == (choice.prompt_token_ids, choice.text)


def test_a_marker_ends_a_middle_and_is_no_part_of_it(granite):
    [pad] = granite.http.post("/tokenize", json={"prompt": "<|fim_pad|>"}).json()["tokens"]
    for prompt, suffix in (("a", "b"), ("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", "")):
        [choice] = middle(granite, prompt, suffix=suffix, **models.force(pad)).choices
        assert (choice.text, choice.finish_reason) == ("", "stop")
    assert granite.complete(max_tokens=2, **models.force(pad)).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1, 2]}, "suffix"),
        ({"echo": True}, "echo"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "right"}, "truncation_side"),
    ],
)
def test_what_cannot_go_with_a_suffix_is_named(granite, fields, param):
    body = {"prompt": "a", "suffix": "b", "max_tokens": 1} | fields
    reply = granite.http.post("/v1/completions", json=body)
    assert refusal(reply) == (400, "unsupported_parameter", param)
    warn = {"X-Endturn-On-Unsupported": "warn"}
    reply = granite.http.post("/v1/completions", json=body, headers=warn)
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, param)


def test_a_chat_takes_no_suffix(granite):
    assert refusal(granite.post_chat(suffix="b")) == (400, "unsupported_parameter", "suffix")


def test_inspect_shows_the_format():
    layout = "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    assert f"Fill in the middle {layout}\n" in endturn("inspect", models.GRANITE).stdout
    fim = json.loads(endturn("inspect", models.GRANITE, "--json").stdout)["fim"]
    assert [marker["before"] for marker in fim["markers"]] == ["prefix", "suffix", None]


def test_a_gguf_file_has_its_markers_found_and_stops_at_them(tmp_path):
    folder = models.write_tiny(tmp_path / "model")
    names = {"<gh_stars>": "<fim_prefix>", "<issue_start>": "<fim_suffix>"}
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in (names | {"<issue_closed>": "<fim_middle>"}).items():
            text = text.replace(old, new)
        path.write_text(text)
    vocab = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    with serve_gguf(convert(folder, tmp_path / "fim.gguf"), "--max-model-len", 256) as server:
        fields = {"suffix": "b", "return_token_ids": True, **models.force(vocab["<file_sep>"])}
        [choice] = server.complete("a", **fields).choices
    expected = ["<fim_prefix>", "a", "<fim_suffix>", "b", "<fim_middle>"]
    assert choice.prompt_token_ids == [vocab[token] for token in expected]
    assert (choice.text, choice.finish_reason) == ("", "stop")
