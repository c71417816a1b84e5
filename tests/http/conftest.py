import pytest

from tests.support.server import BOTH_ENGINES, Server

KEY = "sk-first-key"
ADMITTED = 16
TIMEOUT = 2


@pytest.fixture(scope="session", params=BOTH_ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def guarded(tiny_checkpoint, engine):
    """A server as an operator would run it, with limits small enough to reach."""
    flags = [
        *("--api-key", "sk-second-key", "--allowed-origins", "https://app.example"),
        *("--max-concurrent-requests", ADMITTED, "--max-body-bytes-in-flight", "40M"),
        *("--header-timeout", TIMEOUT, "--body-timeout", TIMEOUT, "--write-timeout", TIMEOUT),
        *("--grammar-timeout", TIMEOUT),
    ]
    with Server(tiny_checkpoint, *flags, engine=engine, key=KEY) as server:
        yield server
