"""`endturn inspect`."""

import json

from tests.support.models import SMOL, copy_smol, edit_json
from tests.support.server import endturn


def test_stale_checkpoint_gets_the_line_that_corrects_it(stale_checkpoint):
    printed = endturn("inspect", stale_checkpoint).stdout
    assert "<|im_end|> (id 2) from chat_template\n" in printed
    assert '"eos_token_id": [0, 2]' in printed


def test_json_report_of_a_sound_checkpoint():
    report = json.loads(
        endturn("inspect", SMOL, "--json", "--chat-template", "chatml-tools").stdout
    )
    sources = ["tokenizer", "generation_config", "config", "chat_template"]
    assert report["stop_tokens"] == [{"id": 2, "text": "<|im_end|>", "sources": sources}]
    assert (report["corrected_eos_token_id"], report["context_length"]) == (None, 8192)
    assert (report["tool_format"], report["reasoning_format"]) == ("hermes", None)


def test_checkpoints_own_code_is_not_run(tmp_path):
    folder = copy_smol(tmp_path / "model", weights=False)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tok", None]})
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=7)
    report = json.loads(endturn("inspect", folder, "--json").stdout)
    assert report["sampling_defaults"] == {"temperature": 0.6, "top_k": 20}
    assert not (tmp_path / "ran").exists()
