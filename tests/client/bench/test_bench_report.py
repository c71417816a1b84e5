"""What `endturn bench` makes of the replies."""

import asyncio
import signal
import subprocess
from html.parser import HTMLParser

import pytest
from aiohttp import web

from endturn.client.bench.sender import ReplyTimer
from tests.client.bench import recorder as mock
from tests.client.bench.recorder import DONE, bench, event, stream, text, usage
from tests.support import server as real


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_a_real_server_is_measured_on_both_routes(tiny_checkpoint, tmp_path):
    flags = ["--requests", 4, "--concurrency", 2, "--prompt-tokens", 10, "--max-tokens", 6]
    flags += ["--param", "ignore_eos=true", "--param", "n=2"]
    with real.Server(tiny_checkpoint) as server:
        _, [chat] = bench(tmp_path, "--url", server.url, *flags)
        result, [ids] = bench(tmp_path, "--url", server.url, *flags, "--api", "completions")
    for summary in chat["summary"], ids["summary"]:
        assert (summary["output_tokens"], summary["finish_reasons"]) == (48, {"length": 8})
        assert 0 < summary["ttft_ms"]["p50"] <= summary["latency_ms"]["p50"]
    assert ids["summary"]["prompt_tokens"] == 40
    assert "Time to first token p99" in result.stdout
    assert "4 ended, 0 failed" in result.stderr


def test_time_per_token_divides_by_usage_however_events_and_reads_are_cut():
    reply = ReplyTimer()
    role = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
    later = text("b c d e", 0) + text("b c", 1, "stop")
    pieces = [role, text("a", 0) + text("a", 1) + later[:9], later[9:], text("", 0, "length")]
    for now, piece in enumerate([*pieces, b": ping\r\n\r\n" + usage(8) + DONE]):
        reply.feed(piece, now)
    assert (reply.first, list(reply.gaps)) == ({0: 1, 1: 1}, [1, 1])
    assert reply.seconds_per_token() == pytest.approx((2 + 1) / (8 - 2))


def test_each_way_to_fail_is_counted_by_kind_and_adds_no_tokens(recorder, tmp_path):
    async def failing(request, body):
        match len(recorder.bodies):
            case 1:
                return web.json_response({"error": {"message": "Slow down"}}, status=429)
            case 2:
                return await stream(request, text("a"), event({"error": {"message": "OOM"}}), DONE)
            case 3:
                return await stream(request, text("a"), usage(1), DONE)
            case 4:
                response = await stream(request, text("a", finish="stop"))
                request.transport.close()
                return response
            case 5:
                return await stream(request, b"data: <html>\n\n")
            case 6:
                return await stream(request, text("a", finish="abort"), usage(1), DONE)
            case 7:
                return await mock.answer(request, body | {"n": 2})
            case 8:
                await asyncio.Event().wait()
        return await mock.answer(request, body)

    recorder.answer = failing
    flags = "--requests", 10, "--concurrency", 1, "--request-timeout", 2
    result, [run] = bench(tmp_path, "--url", recorder.url, *flags, code=1)
    summary = run["summary"]
    assert [request["outcome"] for request in run["requests"]] == [
        *("http_429", "stream_error", "cut_short", "cut_short", "malformed", "aborted"),
        *("wrong_choices", "timeout", "ok", "ok"),
    ]
    assert (summary["failed"], summary["succeeded"], summary["output_tokens"]) == (8, 2, 14)
    assert summary["output_tokens_per_s"] == pytest.approx(14 / summary["duration_s"])
    assert summary["errors"]["stream_error"] == {"count": 1, "example": "OOM"}
    assert "http_429: Slow down" in result.stdout


def test_tokens_are_not_guessed_where_usage_is_missing(recorder, tmp_path):
    recorder.answer = lambda request, _: stream(request, text("a"), text("b", finish="stop"), DONE)
    result, [run] = bench(tmp_path, "--url", recorder.url, "--requests", 2)
    summary = run["summary"]
    assert summary["output_tokens_per_s"] is summary["tpot_ms"] is None
    assert "2 of 2 replies had no usage" in result.stdout


def test_a_client_that_is_kept_from_reading_says_so(recorder, tmp_path):
    async def freezing(request, body):
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.5)
        process.send_signal(signal.SIGCONT)
        return await mock.answer(request, body)

    recorder.answer = freezing
    flags = "--url", recorder.url, "--requests", "2", "--concurrency", "1", "--report-dir", tmp_path
    with subprocess.Popen([real.ENDTURN, "bench", *flags], stdout=subprocess.PIPE) as process:
        assert b"slow to read replies" in process.communicate(timeout=60)[0]


def test_ctrl_c_keeps_a_partial_report(recorder, tmp_path):
    recorder.hang_after(3)
    flags = "--url", recorder.url, "--concurrency", "1,2", "--duration", "600"
    with subprocess.Popen(
        [real.ENDTURN, "bench", *flags, "--report-dir", tmp_path], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            real.wait_until(lambda: len(recorder.bodies) == 4, "a request hangs")
        finally:
            process.send_signal(signal.SIGINT)
        assert "Partial report" in process.communicate(timeout=30)[0]
    [run] = mock.read_runs(tmp_path)
    counts = [run["summary"][key] for key in ("succeeded", "failed", "unfinished")]
    assert (process.returncode, run["status"], counts) == (130, "interrupted", [3, 0, 1])
    assert "Partial report" in Page(tmp_path).text


def test_max_duration_ends_a_run_that_hangs(recorder, tmp_path):
    recorder.hang_after(0)
    settings = {"runtime": {"max_duration_ms": "0.3s"}}
    config = mock.write_config(tmp_path / "c.yaml", recorder.url, settings=settings)
    _, [run] = bench(tmp_path, config, code=1)
    assert (run["status"], run["summary"]["unfinished"]) == ("time_limit", 2)


def test_the_key_reaches_the_server_and_nothing_else(recorder, tmp_path):
    async def echoing(request, _):
        return web.Response(status=401, text=f"\x1b[2JBad {request.headers['Authorization']}")

    recorder.answer = echoing
    endpoint = {"api_key": "${BENCH_KEY}"}
    config = mock.write_config(tmp_path / "c.yaml", recorder.url, endpoint_config=endpoint)
    result, _ = bench(tmp_path, config, code=1, env={"BENCH_KEY": "sk-sesame"})
    assert set(recorder.keys) == {"Bearer sk-sesame"}
    reports = [path.read_text() for path in tmp_path.glob("report.*")]
    for output in result.stdout + result.stderr, *reports:
        assert "Bad Bearer [key]" in output
        assert "sesame" not in output
        assert "\x1b" not in output


def test_runs_are_compared_on_one_page_where_text_stays_text(recorder, tmp_path):
    markup = '"><script>alert(1)</script>'
    flags = "--requests", 2, "--name", markup, "--model", markup, "--param", f"stop={markup}"
    bench(tmp_path / "a", "--url", recorder.url, *flags)
    _, runs = bench(tmp_path, "--compare", tmp_path / "a", tmp_path / "a" / "report.json")
    page = Page(tmp_path)
    assert runs == mock.read_runs(tmp_path / "a") * 2
    assert f"{markup} (1)" in page.text
    assert f"{markup} (2)" in page.text
    assert "polyline" in page.tags
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
