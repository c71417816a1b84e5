"""`endturn batch`."""

import gzip
import shlex
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.batches.lines import answer, as_file, line, parsed
from tests.batches.upstream import questions, running_upstream
from tests.support.server import (
    BOTH_ENGINES,
    ENDTURN,
    ENGINE_FLAGS,
    endturn,
    environment,
    wait_until,
)


@pytest.mark.parametrize("engine", BOTH_ENGINES)
@pytest.mark.slow
def test_killed_run_goes_on_and_ends_with_every_line_once_in_order(
    tiny_checkpoint, tmp_path, engine
):
    source, output = tmp_path / "in.jsonl", tmp_path / "new/out.jsonl"
    text = {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "a", "novelty": 1}}
    lines = [line("typo", temprature=1), text, *(line(f"{i}", max_tokens=8) for i in range(60))]
    source.write_bytes(as_file(lines))
    command = "batch", tiny_checkpoint, "-i", source, "-o", output, *ENGINE_FLAGS[engine]
    with subprocess.Popen([ENDTURN, *command, "--max_inflight=1"], env=environment()) as first:
        wait_until(lambda: output.exists() and output.read_text().count("\n") > 3, "it runs", 300)
        first.kill()
    before = output.read_text().splitlines()[:-1]
    assert len(before) < 60

    second = endturn(*command, timeout=300)
    results = parsed(output.read_text())
    assert (second.returncode, second.stdout) == (0, ""), second.stderr
    assert "61 lines succeeded and 1 failed" in second.stderr
    assert set(before) <= set(output.read_text().splitlines())
    assert [r["custom_id"] for r in results] == [each["custom_id"] for each in lines]
    assert "Did you mean 'temperature'" in results[0]["error"]["message"]
    assert results[1]["response"]["ignored"] == ["novelty"]
    assert {answer(result) for result in results[2:]} == {" cat" * 8}

    source.write_bytes(as_file([line("other")]))
    refused = endturn(*command)
    assert (refused.returncode, "--overwrite" in refused.stderr) == (2, True)
    assert parsed(output.read_text()) == results


@pytest.mark.slow
def test_files_may_be_urls(tiny_checkpoint):
    received = []

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(as_file([line("a")]))

        def do_PUT(self):
            received.extend(parsed(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Bucket) as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{bucket.server_port}/file"
        run = endturn("run-batch", "--model", tiny_checkpoint, "-i", url, "--output-file", url)
        bucket.shutdown()
    assert [answer(result) for result in received] == [" cat cat"], run.stderr


@pytest.mark.parametrize(
    ("names", "words"), [(("absent", "out"), "No such file"), (("in", "in"), "the same file")]
)
def test_mistake_in_the_files_shows_before_a_model_is_looked_for(tmp_path, names, words):
    (tmp_path / "in").write_bytes(as_file([line("a")]))
    run = endturn("batch", "./no-model", "-i", tmp_path / names[0], "-o", tmp_path / names[1])
    assert (run.returncode, words in run.stderr) == (2, True)


def test_file_without_requests_is_one_line_and_no_output(tmp_path):
    (tmp_path / "in").write_text("id,prompt\n" * 10_000)
    run = endturn("batch", "./no-model", "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert (run.returncode, run.stderr.count("\n"), "CSV" in run.stderr) == (2, 1, True)
    assert not (tmp_path / "out").exists()


class TestFinishedWork:
    @pytest.fixture
    def upstream(self):
        with running_upstream() as server:
            yield server

    @pytest.fixture
    def command(self, upstream, tmp_path):
        (tmp_path / "in").write_bytes(questions(*"abcd"))
        (tmp_path / "staging").mkdir()
        files = "-i", f"{tmp_path}/in", "--output-tmp-dir", f"{tmp_path}/staging"
        return "batch", "small", *upstream.flags, *files

    @pytest.fixture
    def output(self, tmp_path):
        return tmp_path / "out"

    def answers(self, content):
        return "".join("!" if result["error"] else answer(result) for result in parsed(content))

    def in_shell(self, script, command):
        script = script.format(shlex.join([ENDTURN, *command]))
        return subprocess.run(
            ["bash", "-c", script], capture_output=True, text=True, env=environment(), timeout=120
        )

    def test_first_releases_results_resume_and_then_hold_to_their_settings(
        self, command, upstream, output
    ):
        """That release wrote this file, when its upstream gave 200, 503, 400 and 429."""
        shutil.copy(Path(__file__).with_name("results_of_first_release.jsonl"), output)
        assert endturn(*command, "-o", output).returncode == 0
        assert (sorted(upstream.asked), self.answers(output.read_text())) == (["b", "d"], "ab!d")
        other = endturn(*command, "-o", output, "--sampling-defaults", '{"temperature": 1.5}')
        assert (other.returncode, "other settings" in other.stderr) == (2, True)
        assert self.answers(output.read_text()) == "ab!d"

    def test_results_that_a_url_refused_are_sent_again_and_not_made_again(
        self, command, upstream, tmp_path
    ):
        upstream.put_status = 403
        refused = endturn(*command, "-o", f"{upstream.url}/results?signature=old")
        [kept] = (tmp_path / "staging").iterdir()
        assert (refused.returncode, str(kept) in refused.stderr) == (1, True)
        upstream.put_status, upstream.stored = 200, None
        assert endturn(*command, "-o", f"{upstream.url}/results?signature=new").returncode == 0
        assert (self.answers(upstream.stored), len(upstream.asked)) == ("abcd", 4)
        assert not kept.exists()

    @pytest.mark.slow
    def test_outage_is_a_failure_and_the_advice_repeats_no_finished_line(
        self, command, upstream, output
    ):
        output.write_text("earlier\n")
        upstream.status_for = lambda text: 503 if text in "bc" else 200
        first = endturn(*command, "-o", output, "--overwrite")
        assert (first.returncode, self.answers(output.read_text())) == (1, "a!!d")
        assert "2 of 4 lines are not done" in first.stderr
        assert "again without --overwrite" in first.stderr
        upstream.status_for, upstream.asked = lambda _: 200, []
        assert endturn(*command, "-o", output, "--upstream-timeout", 5).returncode == 0
        assert (sorted(upstream.asked), self.answers(output.read_text())) == (["b", "c"], "abcd")

    @pytest.mark.slow
    def test_rate_limit_that_passes_is_waited_out(self, command, upstream, output):
        upstream.retry_after = 1
        upstream.status_for = lambda text: 429 if upstream.asked.count(text) < 3 else 200
        assert endturn(*command, "-o", output, "--upstream-retries", 0).returncode == 0
        assert self.answers(output.read_text()) == "abcd"

    @pytest.mark.slow
    @pytest.mark.parametrize("status", [400, 404])
    def test_overwrite_spares_the_results_if_the_upstream_has_no_such_model(
        self, command, upstream, output, status
    ):
        output.write_text("earlier\n")
        upstream.status_for = lambda _: status
        run = endturn(*command, "-o", output, "--overwrite")
        assert (run.returncode, output.read_text()) == (1, "earlier\n")
        assert "were not overwritten" in run.stderr

    @pytest.mark.slow
    def test_overwrite_spares_the_results_if_the_model_does_not_load(self, tmp_path, output):
        (tmp_path / "in").write_bytes(questions("a"))
        output.write_text("earlier\n")
        run = endturn("batch", "./no-model", "-i", tmp_path / "in", "-o", output, "--overwrite")
        assert (run.returncode, output.read_text()) == (2, "earlier\n")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]

    @pytest.mark.slow
    def test_results_outlive_a_closed_pipe_and_reach_the_shells_compressor(
        self, command, upstream, output
    ):
        closed = self.in_shell("set -o pipefail; {} -o - | true", command)
        assert (closed.returncode, "Traceback" in closed.stderr) == (1, False)
        slow_gzip = f"{{}} -o - > >(sleep 1; gzip > {output})"
        assert self.in_shell(slow_gzip, command).returncode == 0
        assert self.answers(gzip.decompress(output.read_bytes())) == "abcd"
        assert len(upstream.asked) == 4

    @pytest.mark.slow
    def test_failed_write_is_one_line_and_the_run_can_go_on(self, command, output):
        full = self.in_shell(f"ulimit -f 1; {{}} -o {output}", command)
        assert (full.returncode, "Traceback" in full.stderr) == (1, False)
        assert "could not be written: File too large" in full.stderr.splitlines()[-1]
        [first, *_] = output.read_text().splitlines()
        assert endturn(*command, "-o", output).returncode == 0
        assert (self.answers(output.read_text()), first in output.read_text()) == ("abcd", True)

    @pytest.mark.slow
    def test_run_ends_well_if_its_files_are_deleted(self, command, upstream, tmp_path, output):
        def delete_and_answer(_):
            (tmp_path / "in").unlink(missing_ok=True)
            output.unlink(missing_ok=True)
            return 200

        upstream.status_for = delete_and_answer
        assert endturn(*command, "-o", output).returncode == 0
        assert self.answers(output.read_text()) == "abcd"
