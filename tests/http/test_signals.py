"""Ctrl-C, Slurm and systemd signal all of a server's processes, and open requests still finish."""

import signal
import subprocess

import psutil
import pytest

from tests.http.load import outcome_of
from tests.support.faults import completion, none_left, running, signal_all
from tests.support.gguf import serve_gguf
from tests.support.server import ENDTURN, ENGINE_FLAGS, Server, environment, free_port, wait_until

PATIENT = ("--shutdown-timeout", 300)
# With this, the model runs in a worker process, as it does on several GPUs.
WITH_A_WORKER = ("--distributed-executor-backend", "mp")


def is_draining(server):
    return server.http.get("/ready").status_code == 503


@pytest.mark.slow
def test_helper_processes_and_llama_server_stay_until_a_second_signal(tiny_gguf):
    with serve_gguf(tiny_gguf, *PATIENT, "--max-model-len", 8192) as server:
        assert server.post_chat(structured_outputs={"choice": ["a"]}).status_code == 200
        with running(server, completion(300), completion(8000, n=16)) as (short, endless):
            helpers = [p for p in server.descendants() if p.ppid() == server.process.pid]
            processes = signal_all(server.process, signal.SIGTERM)
            assert outcome_of(short.result().text) == (" cat" * 300, "length")
            wait_until(lambda: is_draining(server), "it is not ready")
            assert all(helper.status() != psutil.STATUS_ZOMBIE for helper in helpers)
            server.process.terminate()
            assert outcome_of(endless.result().text)[1] == "shutting_down"
        assert (server.process.wait(45), none_left(processes)) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "signum"),
    [(WITH_A_WORKER, signal.SIGINT), (("--data-parallel-size", 2), signal.SIGTERM)],
    ids=["a worker", "two ranks and two front ends"],
)
def test_vllm_finishes_streams_and_starts_the_sequences_that_they_still_need(
    tiny_checkpoint, flags, signum
):
    # A beam search starts new sequences at each step.
    beams = "/v1/completions", {"prompt": "Hi", "beam_width": 2, "max_tokens": 8}
    requests = completion(30), beams, completion(8000)
    with Server(tiny_checkpoint, *flags, *PATIENT, engine="vllm") as server:
        with running(server, *requests) as (stream, search, endless):
            processes = signal_all(server.process, signum)
            assert outcome_of(stream.result().text) == (" cat" * 30, "length")
            assert search.result().json()["usage"]["completion_tokens"] == 8
            server.process.send_signal(signum)
            assert outcome_of(endless.result().text)[1] == "shutting_down"
        assert (server.process.wait(60), none_left(processes)) == (0, True)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_headless_node_finishes_the_streams_of_its_head(tiny_checkpoint):
    pytest.importorskip("vllm")
    common = ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()]
    common += [*PATIENT, *WITH_A_WORKER]
    own = ["--headless", "-dpl", 1, "-dpr", 0, *ENGINE_FLAGS["vllm"]]
    command = [ENDTURN, "serve", tiny_checkpoint, *own, *common]
    node = subprocess.Popen(list(map(str, command)), env=environment())
    try:
        with Server(tiny_checkpoint, "-dpl", 0, *common, engine="vllm") as head:
            path, body = completion(30)
            with head.http.stream("POST", path, json=body) as reply:
                pieces = reply.iter_text()
                first = next(piece for piece in pieces if " cat" in piece)
                processes = signal_all(node, signal.SIGTERM)
                processes += signal_all(head.process, signal.SIGTERM)
                assert outcome_of(first + "".join(pieces)) == (" cat" * 30, "length")
            assert (head.process.wait(60), node.wait(60), none_left(processes)) == (0, 0, True)
    finally:
        node.kill()
