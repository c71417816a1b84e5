"""How the lines of several keys share an engine's places."""

import asyncio
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from endturn.batches.places import Places


def run(size, lines):
    """Run lines of (key, sequences, turns). Returns each start, with what all keys then held."""
    places, held, starts = Places(lambda: size), Counter(), []

    async def one(key, sequences, turns):
        async with places.take(key, sequences) as count:
            held[key] += count
            starts.append((key, sequences, count, held.copy()))
            try:
                for _ in range(turns):
                    await asyncio.sleep(0)
            finally:
                held[key] -= count

    async def main():
        async with asyncio.timeout(30):
            await asyncio.gather(*(one(*line) for line in lines))

    asyncio.run(main())
    return starts


@given(
    st.integers(1, 12),
    st.lists(st.tuples(st.sampled_from([b"a", b"b", b"c"]), st.integers(1, 20), st.integers(0, 5))),
)
def test_every_line_runs_and_the_places_are_never_exceeded(size, lines):
    starts = run(size, lines)
    assert len(starts) == len(lines)
    for _, sequences, count, held in starts:
        assert 1 <= count <= sequences
        assert held.total() <= size


def test_key_that_is_alone_has_every_place_and_a_later_one_gets_half():
    starts = run(12, [(b"a", 1, 5)] * 100 + [(b"b", 1, 5)] * 30)
    assert starts[11][-1] == {b"a": 12}
    assert starts[23][-1] == {b"a": 6, b"b": 6}


def test_wide_lines_leave_another_key_its_half():
    starts = run(12, [(b"a", 64, 5)] * 3 + [(b"b", 64, 5)])
    assert (starts[0][-1], starts[2][-1]) == ({b"a": 12}, {b"a": 6, b"b": 6})
