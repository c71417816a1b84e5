"""Which reader a name given to --tool-call-parser or --reasoning-parser gets."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest

from endturn.core.errors import SetupError
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from endturn.launch.parsers import check_parser_names, with_named_parsers
from endturn.model.formats.detect import REASONING_NAMES, TOOL_NAMES
from tests.support import models
from tests.support.delegation import TOOLS, read, write_checkpoint
from tests.support.formats import UNKNOWN_CALLS
from tests.support.server import require_vllm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(models.copy_smol(tmp_path_factory.mktemp("smol"), weights=False))


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("endturn"), "propagate", True)
    caplog.set_level(logging.INFO, "endturn")
    return caplog


@pytest.fixture
def no_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)


def test_every_name_that_vllm_registers_reads_a_reply_or_says_what_it_lacks(tmp_path):
    require_vllm()
    from endturn.engines.vllm.text.parsers import reasoning_names, tool_names

    options = ModelOptions(write_checkpoint(tmp_path, UNKNOWN_CALLS))
    checkpoint = open_checkpoint(options)
    names = [{"tool_call_parser": name} for name in tool_names() - TOOL_NAMES]
    names += [{"reasoning_parser": name} for name in reasoning_names() - REASONING_NAMES]
    refused = []
    for name in names:
        try:
            opened = with_named_parsers(checkpoint, replace(options, **name))
        except SetupError as error:
            refused.append(str(error))
            continue
        found = opened.format.tools if "tool_call_parser" in name else opened.format.reasoning
        assert found.name in (f"vllm:{next(iter(name.values()))}", "think")  # By the vocabulary.
        reasoning, content, calls = read(opened, "Hello wörld.", TOOLS)
        assert "Hello wörld." in reasoning + content and not calls, name
    # They want marker tokens, a response_template or a package of their own.
    assert all("vLLM cannot build this parser" in line and "\n" not in line for line in refused)
    assert len(refused) < len(names) / 4


def test_an_unknown_name_gets_the_nearest_of_vllms():
    require_vllm()
    with pytest.raises(SetupError, match=r"--reasoning-parser.*Did you mean 'seed_oss'\?.*think"):
        check_parser_names(ModelOptions(reasoning_parser="seed-oss"))


def test_our_own_names_are_checked_without_importing_vllm():
    code = (
        "import sys; from endturn.launch.parsers import ModelOptions, check_parser_names;"
        "check_parser_names(ModelOptions(tool_call_parser='glm45', reasoning_parser='qwen3'));"
        "sys.exit('vllm' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_parser_that_does_not_fit_the_tokenizer_stops_the_start(folder):
    require_vllm()
    with pytest.raises(SetupError, match=r"--tool-call-parser lfm2: .*<\|tool_call_start\|>"):
        open_checkpoint(ModelOptions(folder, chat_template=UNKNOWN_CALLS, tool_call_parser="lfm2"))


@pytest.mark.parametrize("name", ["granite4", "qwen3_coder"])
@pytest.mark.parametrize("has_vllm", [True, False])
def test_the_format_that_the_checkpoint_shows_is_used(folder, said, request, name, has_vllm):
    require_vllm() if has_vllm else request.getfixturevalue("no_vllm")
    options = ModelOptions(folder, chat_template="chatml-tools", tool_call_parser=name)
    assert open_checkpoint(options).format.tools.name == "hermes"
    assert f"--tool-call-parser {name}: using the hermes format" in said.text


def test_overriding_the_format_that_the_template_shows_is_pointed_out(folder, said):
    options = ModelOptions(folder, chat_template="chatml-tools", tool_call_parser="glm")
    assert open_checkpoint(options).format.tools.name == "glm"
    assert "--tool-call-parser glm: the chat template shows hermes" in said.text


@pytest.mark.usefixtures("no_vllm")
def test_without_vllm_a_format_that_is_not_found_stops_the_start(folder):
    options = ModelOptions(folder, chat_template=UNKNOWN_CALLS, tool_call_parser="hermez")
    with pytest.raises(SetupError, match=r"Did you mean 'hermes'\?.*vllm extra"):
        open_checkpoint(options)
