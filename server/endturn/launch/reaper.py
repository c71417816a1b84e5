"""A small process that kills the processes that the server started, once the server is gone.

A server that is killed cannot clean up, and vLLM's processes would keep the GPU. The reaper
learns of its death when a pipe closes that only the server holds.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 1
# This process is spared, because it frees the others' shared memory and then exits.
_ENDS_BY_ITSELF = "multiprocessing.resource_tracker"


@contextmanager
def reaping(*folders: str) -> Iterator[None]:
    """Kill every process started in the block once the block ends, however it ends.

    The `folders` are deleted too, except any that holds a file named `keep`.
    """
    # A shell's `>(gzip)` is our child too, and so is whatever a script began before its `exec`.
    inherited = [process.pid for process in psutil.Process().children(recursive=True)]
    command = [sys.executable, "-P", __file__, str(os.getpid()), json.dumps(inherited), *folders]
    # In a session of its own, the reaper survives a signal to the server's process group.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _reap_after(server: psutil.Process, inherited: Collection[int]) -> None:
    # Orphans are re-parented, so they must be known beforehand. psutil guards against reused ids.
    started: set[psutil.Process] = set()
    ended = False
    while not ended:
        ended = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])
        for child in _children(server):
            if child.pid not in inherited and child.pid != os.getpid():
                started.update([child, *_children(child, recursive=True)])
        started = {process for process in started if process.is_running()}
    for process in started:
        with suppress(psutil.Error):
            if _ENDS_BY_ITSELF not in " ".join(process.cmdline()):
                process.kill()


def _children(process: psutil.Process, *, recursive: bool = False) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children(recursive)
    return []


if __name__ == "__main__":
    # systemd and Slurm signal every process.
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        _reap_after(psutil.Process(int(sys.argv[1])), json.loads(sys.argv[2]))
    for folder in sys.argv[3:]:
        if not Path(folder, "keep").exists():
            shutil.rmtree(folder, ignore_errors=True)
