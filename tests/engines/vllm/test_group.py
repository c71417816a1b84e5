"""Two front-end processes on one port and one engine."""

import signal
from pathlib import Path

import httpx
import pytest

from tests.http.load import long_stream, outcome_of, run_all
from tests.support.faults import break_engine, completion, none_left, running, signal_all
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def group(tiny_checkpoint):
    flags = ["--api-server-count", 2, "--stall-timeout", 8, "--shutdown-timeout", 120]
    with Server(tiny_checkpoint, *flags, engine="vllm", env={"OMP_NUM_THREADS": "1"}) as server:
        yield server


def front_ends(server):
    def listens(process):
        port = server.http.base_url.port
        return any(c.laddr.port == port and c.status == "LISTEN" for c in process.net_connections())

    return [process for process in server.descendants() if listens(process)]


def test_metrics_count_each_request_once_and_sigterm_drains_both(group):
    async def ask(session):
        async with session.post("/v1/completions", json=long_stream(2)) as reply:
            return outcome_of(await reply.text())

    for asleep in front_ends(group):  # The other front end must then take the connections.
        asleep.suspend()
        assert run_all(group, [ask] * 10) == [(" cat cat", "length")] * 10
        asleep.resume()
    wait_until(lambda: group.metric("endturn_requests_total", 0, status="200") == 20, "all count")
    assert group.metric("endturn_generated_tokens_total") == 40
    assert group.metric("vllm:request_success_total") == 20

    processes = group.descendants()
    with running(group, *[completion(60)] * 4) as replies:
        group.process.terminate()
        assert {outcome_of(r.result().text) for r in replies} == {(" cat" * 60, "length")}
    assert (group.process.wait(timeout=60), none_left(processes)) == (0, True)


def test_socket_files_last_for_a_front_end_that_starts_late_and_go_at_the_end(group):
    sockets = [each for process in front_ends(group) for each in process.net_connections("unix")]
    paths = {Path(each.laddr) for each in sockets if each.laddr.startswith("/")}
    assert len([path for path in paths if path.exists()]) == 4
    group.process.terminate()
    assert group.process.wait(timeout=60) == 0
    assert not any(path.exists() for path in paths)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_signal_drains_one_front_end_while_the_other_still_starts(
    tiny_checkpoint, tmp_path, signum
):
    plugin, held = tmp_path / "hold.py", tmp_path / "held"
    plugin.write_text(
        "import multiprocessing, pathlib, time\n"
        "if multiprocessing.current_process().name == 'ApiServer_1':\n"
        f"    pathlib.Path('{held}').touch()\n"
        "    time.sleep(600)\n"
    )
    flags = ["--api-server-count", 2, "--shutdown-timeout", 120]
    with Server(
        tiny_checkpoint, *flags, "--reasoning-parser-plugin", plugin, engine="vllm"
    ) as group:
        wait_until(held.exists, "the second front end is held in its start")
        with running(group, completion(30)) as [reply]:
            processes = signal_all(group.process, signum)
            assert outcome_of(reply.result().text) == (" cat" * 30, "length")
        assert (group.process.wait(timeout=60), none_left(processes)) == (0, True)
        assert "Traceback" not in group.log


def test_response_stored_by_one_front_end_is_continued_by_the_other(group):
    body, prompts = {"input": "Hi", "max_output_tokens": 1}, []
    for asleep in front_ends(group):
        asleep.suspend()
        response = httpx.post(f"{group.url}/v1/responses", json=body, timeout=180).json()
        asleep.resume()
        body["previous_response_id"] = response["id"]
        prompts.append(response["usage"]["input_tokens"])
    assert prompts[0] < prompts[1]


@pytest.mark.parametrize("fault", ["front end", "die", "freeze"])
def test_one_failure_ends_the_group_with_no_orphan_and_no_hanging_client(group, fault):
    processes, connections = group.descendants(), []
    for asleep in (members := front_ends(group)):
        asleep.suspend()
        connections.append(group.open_post("/v1/completions", long_stream(8000)))
        assert b" 200 " in connections[-1].recv(64)
        asleep.resume()
    members[0].kill() if fault == "front end" else break_engine(group, fault, None)

    # The first connection is the second member's. Each must end within the socket's timeout.
    endings = [connection.makefile("rb").read() for connection in connections]
    assert [b"engine_unavailable" in ending for ending in endings] == [True, fault != "front end"]
    assert not any(b"[DONE]" in ending for ending in endings)
    assert (group.process.wait(timeout=60), none_left(processes)) == (1, True)
