"""The code that both kinds of batch run, stopped at every possible byte."""

import asyncio
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.batches.job import Job
from endturn.batches.requests import Requests
from endturn.batches.results import Outcome
from tests.batches.lines import CHAT, as_file, line, parsed


def run(source, output, limit=1000):
    """The numbers of the lines that were sent, and the results in order."""
    sent = []

    async def send(line):
        sent.append(line.number)
        await asyncio.sleep(line.number % 3 / 1000)
        return Outcome(200, {"echo": line.custom_id})

    async def main():
        job = await Job.open(Requests(io.BytesIO(source), [CHAT], limit), output, "model")
        await job.run(send, concurrency=4)
        await job.aclose()
        return b"".join(job.results.in_order())

    return sent, asyncio.run(main())


@given(st.floats(0, 1), st.sampled_from([b"", b"\0" * 40]))
def test_after_any_cut_only_the_missing_lines_are_done(share, debris):
    source = as_file([line("a"), "", "{", line("b"), line("a"), *map(line, "cdefg")])
    everything, whole = run(source, first := io.BytesIO())
    kept = first.getvalue()[: round(share * len(first.getvalue()))]
    done = {int(r["id"].rpartition("_")[2]) for r in parsed(kept[: kept.rfind(b"\n") + 1])}
    sent, resumed = run(source, output := io.BytesIO(kept + debris))
    assert (sorted(sent), resumed) == (sorted(set(everything) - done), whole)
    assert sorted(output.getvalue().splitlines()) == sorted(whole.splitlines())


@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        ("[1, 2]", "invalid_json", "one JSON object"),
        ('{"custom_id": "x", ', "invalid_json", "column"),
        ({"customid": "x", "url": CHAT, "body": {}}, "missing_parameter", "misspelt as 'customid'"),
        (line("x") | {"body": "text"}, "invalid_value", "body: must be an object"),
        (line("x") | {"method": "GET"}, "invalid_value", "method"),
        (line("x", url="/health"), "invalid_url", CHAT),
        (line("x", stream=True), "unsupported_parameter", "stream"),
        (line("x", stop="y" * 5000), "limit_exceeded", "--max-body-bytes"),
        (line("a"), "duplicate_custom_id", "earlier"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_line_gets_its_own_error(bad, code, words):
    sent, results = run(as_file([line("a"), bad, line("b")]), io.BytesIO())
    error = parsed(results)[1]["error"]
    assert (sorted(sent), error["code"], error["line"]) == ([1, 3], code, 2)
    assert words in error["message"]


def test_file_as_an_editor_saves_it_gives_the_same_results():
    clean = as_file([line("a"), line("b")])
    typed = b"\xef\xbb\xbf" + clean.replace(b"\n", b" \r\n\r\n").strip()
    bodies = [[r["response"] for r in parsed(run(s, io.BytesIO())[1])] for s in (clean, typed)]
    assert bodies[0] == bodies[1]


@pytest.mark.slow
def test_memory_is_a_few_bytes_a_line(tmp_path):
    count = 100_000
    (tmp_path / "in").write_bytes(as_file(line(f"request-{i}") for i in range(count)))

    async def send(line):
        return Outcome(200, line.body)

    async def main(source, output):
        job = await Job.open(Requests(source, [CHAT], 1000), output, "model")
        await job.run(send, concurrency=64)
        return job.results.completed

    with (tmp_path / "in").open("rb") as source, (tmp_path / "out").open("w+b") as output:
        tracemalloc.start()
        assert asyncio.run(main(source, output)) == count
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 100 * count
