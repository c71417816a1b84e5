"""The server on a machine as it comes: a low limit on files, a log that is stuck, a hang-up."""

import os
import resource
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support.server import ENGINE_FLAGS, PLAIN, environment, free_port, wait_until

SHORT = {"prompt": "a", "max_tokens": 1}


@contextmanager
def serving(model, **options):
    port = free_port()
    command = [*PLAIN, "serve", model, *ENGINE_FLAGS["transformers"], "--port", str(port)]
    process = subprocess.Popen(command, env=environment(), start_new_session=True, **options)

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
            wait_until(is_up, "the server is up", timeout=300)
            yield process, http
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def unread(tiny_checkpoint):
    """Nobody reads its output, and it starts with few files allowed."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with serving(
        tiny_checkpoint,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)),
    ) as started:
        yield started


@pytest.mark.slow
def test_log_that_nobody_reads_holds_up_no_request_and_loses_no_line(unread):
    process, http = unread
    for _ in range(600):  # Over twice what a pipe holds.
        assert http.get("/" + "x" * 80, headers={"X-Request-Id": "r" * 100}).status_code == 404
    assert http.post("/v1/completions", json=SHORT).status_code == 200
    lines = iter(process.stderr.readline, b"")
    for _ in range(600):
        assert any(b'"status":404' in line for line in lines)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it reads another process's limits")
def test_limit_on_open_files_fits_the_requests_that_are_admitted(unread):
    soft, hard = resource.prlimit(unread[0].pid, resource.RLIMIT_NOFILE)
    assert soft >= min(hard, 2 * 2048)


def test_hang_up_ends_neither_a_stream_nor_the_server(unread):
    process, http = unread
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as reply:
        os.killpg(process.pid, signal.SIGHUP)
        assert reply.read().endswith(b"[DONE]\n\n")
    assert http.get("/ready").is_success


def test_stuck_log_holds_up_no_exit_and_leaves_no_process(unread):
    process, http = unread
    for _ in range(400):
        http.get("/" + "x" * 80, headers={"X-Request-Id": "r" * 100})
    others = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    assert process.wait(60) == 0

    def is_gone(other):
        with suppress(psutil.NoSuchProcess):
            return other.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, others)), "they are gone")


@pytest.mark.slow
@pytest.mark.parametrize("disk", ["a device", "a file"])
def test_full_disk_under_the_log_stops_nothing(tiny_checkpoint, tmp_path, disk):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**28, 2**28))

    with open("/dev/full" if disk == "a device" else tmp_path / "log", "ab") as log:  # noqa: PTH123
        if disk == "a file":
            log.truncate(2**28)
        with serving(tiny_checkpoint, stdout=log, stderr=log, preexec_fn=fill) as (_, http):
            for _ in range(100):
                assert http.post("/v1/completions", json=SHORT).status_code == 200
