import json
import os

import pytest
from hypothesis import settings

from endturn.cli.process import collect_rarely
from tests.support import models
from tests.support.gguf import llamacpp_server, stale_gguf, tiny_gguf
from tests.support.server import QUIET, ROOT, Server
from tests.support.shared import NO_SHARED

__all__ = ["llamacpp_server", "stale_gguf", "tiny_gguf"]

# `make test-slow` runs this file on an older vLLM.
collect_ignore = ["engines/vllm/test_processor_v1.py"]

os.environ.update(QUIET)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

collect_rarely()


def pytest_configure(config):
    # This is a plugin, since the hooks of a conftest in a subfolder see no session fixtures.
    config.pluginmanager.import_plugin("tests.support.shared_servers")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks a tool")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_skip((yield), collector.config)


def _fail_skip(report, config):
    """Only data from outside the project may be missing."""
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(allowed in reason for allowed in (NO_SHARED, "got empty parameter set")):
            report.outcome, report.longrepr = "failed", f"--no-skips: {reason}"
    return report


@pytest.fixture(scope="session")
def stale_checkpoint(tmp_path_factory):
    return models.write_stale(tmp_path_factory.mktemp("stale"))


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return models.write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def transformers_server():
    with Server(models.SMOL) as server:
        yield server


@pytest.fixture(scope="session")
def vllm_server(stale_checkpoint):
    """vLLM is slow to start, so one server runs everything, on the harder checkpoint.

    That is a folder, which must need no Hub. Its template also shows tools.
    """
    own = json.loads((stale_checkpoint / "tokenizer_config.json").read_bytes())["chat_template"]
    with_tools = (ROOT / "server/endturn/model/templates/chatml-tools.jinja").read_text()
    template = "{% if tools %}" + with_tools.strip() + "{% else %}" + own + "{% endif %}"
    flags = ["--chat-template", template]
    with Server(stale_checkpoint, *flags, engine="vllm", env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def granite_server():
    """It takes 3 GB, so it does not stay for the whole session."""
    with Server(models.GRANITE) as server:
        yield server


@pytest.fixture(scope="module")
def granite_vllm_server():
    with Server(models.GRANITE, "--max-model-len", 2048, engine="vllm") as server:
        yield server


@pytest.fixture(
    params=["granite_server", pytest.param("granite_vllm_server", marks=pytest.mark.slow)],
    ids=["transformers", "vllm"],
)
def granite(request):
    """A model that calls tools unforced, on each engine. Only `make test-slow` runs it on vLLM."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["transformers", "vllm"])
def local_engine(request):
    return request.param


@pytest.fixture
def server(request, local_engine):
    return request.getfixturevalue(f"{local_engine}_server")


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(models.SMOL)


@pytest.fixture(scope="session")
def reference():
    """The model run directly, to check the servers against."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    return model.requires_grad_(False)
