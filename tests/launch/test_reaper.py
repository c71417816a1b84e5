"""The reaper ends what endturn started, and nothing of the user's."""

import shlex
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.server import wait_until

PROGRAM = """
import subprocess, sys, time
from endturn.launch.reaper import reaping

with reaping(*sys.argv[1:]):
    engine = subprocess.Popen(["sh", "-c", "sleep 60; true"])
    time.sleep(60)
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_kill_ends_our_processes_and_folders_and_spares_the_users(tmp_path):
    kept, temporary = tmp_path / "kept", tmp_path / "temporary"
    for path in (kept / "keep", temporary / "data"):
        path.parent.mkdir()
        path.touch()
    # The user's job starts a child of its own only once the reaper is watching.
    program = shlex.join([sys.executable, "-c", PROGRAM, str(kept), str(temporary)])
    script = f"(read; sleep 61; true) <&0 & exec {program}"
    with subprocess.Popen(["bash", "-c", script], stdin=subprocess.PIPE) as server:

        def find(word):
            family = psutil.Process(server.pid).children(recursive=True)
            return next((p for p in family if word in p.cmdline()), None)

        ours = wait_until(lambda: find("60"), "the engine runs")
        server.stdin.close()
        theirs = wait_until(lambda: find("61"), "the user's job runs")
        time.sleep(3)  # The reaper looks once a second.
        server.kill()
    wait_until(lambda: not temporary.exists() and not is_alive(ours), "the reaper is done")
    assert (is_alive(theirs), (kept / "keep").exists()) == (True, True)
    theirs.kill()
