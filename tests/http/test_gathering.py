"""Under load, events share writes. A reader sees the same stream either way."""

import pytest

from tests.http.load import long_stream, outcome_of, run_all
from tests.support.server import Server

TOKENS = 30


@pytest.fixture(scope="module")
def patient(tiny_checkpoint):
    """Its delay outlasts any stream here, so what is gathered does not depend on timing."""
    with Server(tiny_checkpoint, "--max-stream-delay-ms", 10_000) as server:
        yield server


async def events_by_write(session):
    async with session.post("/v1/completions", json=long_stream(TOKENS)) as reply:
        writes = [b""]
        async for data, is_end in reply.content.iter_chunks():
            writes[-1] += data
            writes += [b""] * is_end
    assert outcome_of(b"".join(writes).decode()) == (" cat" * TOKENS, "length")
    return [write.count(b"data: {") for write in writes if write]


def test_few_streams_get_every_token_at_once(patient):
    for writes in run_all(patient, [events_by_write] * 4):
        assert writes == [1] * TOKENS


def test_many_streams_get_the_first_token_at_once_and_the_rest_together(patient):
    streams = run_all(patient, [events_by_write] * 32)
    assert {writes[0] for writes in streams} == {1}
    assert sum(map(len, streams)) < 32 * TOKENS / 2
