"""`endturn batch`."""

import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.batches.lines import answer, as_file, line, parsed
from tests.support.server import (
    BOTH_ENGINES,
    ENDTURN,
    ENGINE_FLAGS,
    endturn,
    environment,
    wait_until,
)


@pytest.mark.parametrize("engine", BOTH_ENGINES)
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
