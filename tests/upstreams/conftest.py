import pytest

from tests.upstreams.upstream import MockUpstream, relay


@pytest.fixture(scope="session")
def mock():
    with MockUpstream() as mock:
        yield mock
        mock.shutdown()


@pytest.fixture
def upstream(mock):
    mock.received.clear()
    mock.script.clear()
    return mock


@pytest.fixture(scope="session")
def to_openai(mock):
    with relay("large", mock.url) as server:
        yield server


@pytest.fixture(scope="session")
def to_vllm(mock, stale_checkpoint):
    flags = ("--upstream", "vllm", "--tokenizer", stale_checkpoint)
    with relay("large", f"{mock.url}/v1/", *flags) as server:
        yield server


@pytest.fixture(scope="session")
def to_anthropic(mock):
    with relay("large", mock.url, engine="anthropic") as server:
        yield server
