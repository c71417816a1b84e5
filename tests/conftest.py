import os

import pytest
from hypothesis import settings

from tests.support import models
from tests.support.server import QUIET, Server

os.environ.update(QUIET)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Two workers share the suite, split so that few servers have to start in both.
_WITH_THE_MAIN_SERVERS = ("tests/api/", "tests/agents/", "tests/client/test_", "tests/test_library")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        group = "main" if item.nodeid.startswith(_WITH_THE_MAIN_SERVERS) else "rest"
        item.add_marker(pytest.mark.xdist_group(group))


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

    That is a folder, which must need no Hub.
    """
    with Server(stale_checkpoint, engine="vllm", env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture(params=["transformers", "vllm"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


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
