"""The code that both kinds of batch run, stopped at every possible byte."""

import asyncio
import gzip
import io
import json
import tracemalloc
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.batches.job import UnfinishedError
from endturn.batches.requests import InputError, Requests
from endturn.batches.results import Outcome
from tests.batches.jobs import open_job
from tests.batches.lines import CHAT, as_file, line, parsed


def run(source, output, limit=1000):
    """The numbers of the lines that were sent, and the results in order."""
    sent = []

    async def send(line):
        sent.append(line.number)
        await asyncio.sleep(line.number % 3 / 1000)
        return Outcome(200, {"echo": line.custom_id})

    async def main():
        async with open_job(Requests(io.BytesIO(source), [CHAT], limit), output) as job:
            await job.run(send, concurrency=4)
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


def attempt(source, output, status_for, concurrency=4):
    """One run against a model that may fail. Gives the job and how often each line was sent."""
    sent = Counter()

    async def send(line):
        sent[line.number] += 1
        status = status_for(line, sent[line.number])
        return Outcome(status, {"error": {"code": "failure", "message": "It failed."}})

    async def main():
        async with open_job(Requests(source, [CHAT], 1000), output) as job:
            with suppress(UnfinishedError):
                await job.run(send, concurrency, pauses=(0, 0))
                assert not job.remaining
        return job

    return asyncio.run(main()), sent


@given(st.lists(st.sampled_from([200, 400, 404, 429, 500, 502, 503]), min_size=1, max_size=12))
def test_resume_does_exactly_the_lines_that_were_not_to_blame(statuses):
    source, output = io.BytesIO(as_file(map(line, range(len(statuses))))), io.BytesIO()
    again = {i + 1 for i, status in enumerate(statuses) if status >= 429}
    job, _ = attempt(source, output, lambda line, _: statuses[line.number - 1])
    assert job.remaining == job.results.unfinished == len(again)
    job, sent = attempt(source, output, lambda *_: 200)
    assert (sent, job.remaining, job.results.unfinished) == (Counter(again), 0, 0)
    ended = [r["response"]["status_code"] for r in parsed(b"".join(job.results.in_order()))]
    assert ended == [200 if status >= 429 else status for status in statuses]


def test_failure_that_passes_is_retried_within_the_run():
    source = io.BytesIO(as_file(map(line, "abcde")))
    job, sent = attempt(source, io.BytesIO(), lambda _, count: 200 if count == 3 else 429)
    assert (job.results.completed, sent.total()) == (5, 15)


def test_model_that_is_down_is_left_alone_while_the_other_goes_on():
    source = io.BytesIO(as_file(line(i, model=("up", "down")[i % 2]) for i in range(1000)))
    statuses = {"up": 200, "down": 503}
    job, sent = attempt(source, io.BytesIO(), lambda line, _: statuses[line.body["model"]])
    assert (job.results.completed, job.remaining) == (500, 500)
    assert sent.total() < 500 + 60


def test_lines_that_always_fail_do_not_keep_out_the_rest():
    source, output = io.BytesIO(as_file(map(line, range(100)))), io.BytesIO()
    for _ in range(2):
        job, _ = attempt(source, output, lambda line, _: 500 if line.number <= 50 else 200, 1)
    assert job.results.completed == 50


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content[: content.index(b"\n", len(content) // 2) + 1],
        lambda content: content[:-9],
        lambda content: content.replace(b"Hi", b"Ho"),
        lambda content: content + as_file([line("more")]),
    ],
    ids=["lines cut", "a line torn", "edited", "longer"],
)
@pytest.mark.parametrize("count", [3, 200])
def test_input_that_changes_is_a_failure_and_spoils_no_result(tmp_path, change, count):
    content, path, output = as_file(map(line, range(count))), tmp_path / "in", io.BytesIO()
    path.write_bytes(content)

    def status_for(line, _):
        assert line.body["messages"][0]["content"] == "Hi"
        if line.number == 1:
            path.write_bytes(change(content))
        return 200

    with path.open("rb") as source, pytest.raises(InputError, match="changed during the run"):
        attempt(source, output, status_for)
    job, _ = attempt(io.BytesIO(content), output, lambda *_: 200)
    assert job.results.completed == count


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no requests"),
        (b"\n \n", "no requests"),
        (json.dumps([line("a"), line("b")]).encode(), "JSON array"),
        (json.dumps([line("a"), line("b")], indent=1).encode(), "JSON array"),
        (as_file(["[", json.dumps(line("a")) + ",", line("b"), "]"]), "JSON array"),
        (json.dumps(line("a"), indent=1).encode(), "span several lines"),
        (as_file([line("a")]).decode().encode("utf-16"), "UTF-16"),
        (as_file([line("a")]).decode().encode("utf-16-be"), "UTF-16"),
        (b'{"custom_id": "caf\xe9"}\n', "UTF-8"),
        (b"custom_id,prompt\na,Hi\n", "CSV"),
        (gzip.compress(as_file([line("a")])), "gzip"),
        (as_file([line("a")["body"]]), "Line 1: custom_id: is required"),
        (as_file([line("a"), *["junk"] * 5000]), "Line 2: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_that_is_not_of_requests_is_refused_with_one_cause(content, words):
    with pytest.raises(InputError, match=words):
        run(content, output := io.BytesIO(b"earlier"))
    assert output.getvalue() == b"earlier"


@pytest.mark.slow
def test_memory_is_a_few_bytes_a_line(tmp_path):
    count = 100_000
    lines = (line(f"request-{i}", prompt=f"{i % (count // 2):10}" * 40) for i in range(count))
    (tmp_path / "in").write_bytes(as_file(lines))

    async def send(line):
        return Outcome(200, line.body)

    async def main(source, output):
        async with open_job(Requests(source, [CHAT], 1000), output) as job:
            await job.run(send, concurrency=64)
        return job.results.completed

    with (tmp_path / "in").open("rb") as source, (tmp_path / "out").open("w+b") as output:
        tracemalloc.start()
        assert asyncio.run(main(source, output)) == count
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 100 * count
