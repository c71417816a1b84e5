"""`endturn inspect`."""

import json

import pytest

from tests.support import unusual
from tests.support.models import SMOL, copy_smol, edit_json
from tests.support.server import endturn, require_vllm


def test_stale_checkpoint_gets_the_line_that_corrects_it(stale_checkpoint):
    printed = endturn("inspect", stale_checkpoint).stdout
    assert "<|im_end|> (id 2) from chat_template\n" in printed
    assert '"eos_token_id": [0, 2]' in printed
    assert "calls_as_text: past calls are written into the assistant's text\n" in printed


@pytest.mark.slow
def test_json_report_of_a_sound_checkpoint():
    report = json.loads(
        endturn("inspect", SMOL, "--json", "--chat-template", "chatml-tools").stdout
    )
    sources = ["tokenizer", "generation_config", "config", "chat_template"]
    assert report["stop_tokens"] == [{"id": 2, "text": "<|im_end|>", "sources": sources}]
    assert (report["corrected_eos_token_id"], report["context_length"]) == (None, 8192)
    assert (report["tool_format"], report["reasoning_format"]) == ("hermes", None)
    assert list(report["adaptations"]) == ["developer_as_system", "order_calls"]


def test_checkpoints_own_code_is_not_run(tmp_path):
    folder = copy_smol(tmp_path / "model", weights=False)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tok", None]})
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=7)
    report = json.loads(endturn("inspect", folder, "--json").stdout)
    assert report["sampling_defaults"] == {"temperature": 0.6, "top_k": 20}
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_stop_tokens_of_an_own_tokenizer_class_are_shown_without_running_it(tmp_path):
    require_vllm()
    folder = unusual.write_own_class(tmp_path)
    (folder / "own.py").write_text("raise SystemExit(9)")
    result = endturn("inspect", folder, "--json")
    stops = [(token["id"], token["text"]) for token in json.loads(result.stdout)["stop_tokens"]]
    assert stops == [(unusual.RANKS, "[EOS]"), (unusual.RANKS + 5, "<|im_end|>")]
    assert "--trust-remote-code" in result.stderr


@pytest.mark.slow
def test_trusted_checkpoint_is_read_through_vllms_renderer(tmp_path):
    require_vllm()
    folder = unusual.write_own_class(tmp_path, unusual.ENCODES_CHATS, template=None)
    flags = ["--json", "--trust-remote-code", "--tokenizer-mode", "kimi_k3"]
    report = json.loads(endturn("inspect", folder, *flags).stdout)
    assert (report["tokenizer_mode"], report["has_chat_template"]) == ("kimi_k3", True)
    assert [token["text"] for token in report["stop_tokens"]] == ["[EOS]", "<|im_end|>"]
