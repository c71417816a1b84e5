import pytest

from tests.client.bench.recorder import Recorder


@pytest.fixture
def recorder():
    with Recorder() as server:
        yield server
