"""Where a checkpoint's files come from."""

import pytest
from huggingface_hub import snapshot_download

from endturn.core.errors import SetupError
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from tests.support.models import SMOL, copy_smol, edit_json
from tests.support.server import endturn


@pytest.mark.parametrize("lacks", [None, "generation_config.json"])
def test_offline_cache_needs_only_the_files_that_change_answers(tmp_path, lacks):
    needed = {"config.json", "generation_config.json", "tokenizer*"} - {lacks}
    snapshot_download(SMOL, cache_dir=tmp_path, allow_patterns=[*needed])
    done = endturn("inspect", SMOL, env={"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    assert done.returncode == (2 if lacks else 0), done.stderr
    assert not lacks or f"lacks {lacks}" in done.stderr


def test_model_in_a_bucket_is_refused_without_its_secret():
    with pytest.raises(SetupError, match="from s3:// URLs") as refusal:
        load_checkpoint(Source("s3://user:SESAME@bucket/model"))
    assert "SESAME" not in str(refusal.value)


def test_draft_model_is_refused_with_its_verifiers_name(tmp_path):
    verifier = {"verifier": {"name_or_path": "org/verifier"}}
    edit_json(copy_smol(tmp_path, weights=False) / "config.json", speculators_config=verifier)
    with pytest.raises(SetupError, match="Serve org/verifier"):
        load_checkpoint(Source(str(tmp_path)))
