"""A GGUF whose pre-tokenizer endturn does not know gets llama.cpp's own ids, or is not served."""

import asyncio

import pytest

from endturn.core.errors import SetupError
from endturn.engines.llamacpp.splitting import settle_splitting
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.gguf import splitting_rules
from tests.support.gguf import convert, serve_gguf
from tests.support.tools import find_tool

TEXT = "They'll say (twice):\n\n    x = 1234\n\nf(x)\n\nself.name"


@pytest.mark.slow
def test_unknown_name_gets_the_rule_that_llamacpp_has_for_it(tiny_checkpoint, tmp_path):
    def ids_under(name):
        path = convert(tiny_checkpoint, tmp_path / f"{name}.gguf", splitting=name)
        return load_checkpoint(Source(str(path))).tokenizer.encode(TEXT)

    # llama.cpp gives "stablelm2" the rule of "qwen2".
    assert "stablelm2" not in splitting_rules()
    assert ids_under("stablelm2") != (expected := ids_under("qwen2"))
    with serve_gguf(tmp_path / "stablelm2.gguf") as server:
        assert server.http.post("/tokenize", json={"prompt": TEXT}).json()["tokens"] == expected


@pytest.mark.parametrize(
    ("name", "cause"), [("superbpe", "No rule that endturn knows"), ("made-up", "upgrade it")]
)
def test_name_that_no_rule_fits_stops_the_start(tiny_checkpoint, tmp_path, name, cause):
    path = convert(tiny_checkpoint, tmp_path / "model.gguf", splitting=name)
    checkpoint = load_checkpoint(Source(str(path)))
    with pytest.raises(SetupError, match=f"{cause}.* with --tokenizer"):
        asyncio.run(settle_splitting(checkpoint, str(find_tool("llama-server"))))
